"""How far a tile's colour and texture lie from those of training. A bundle keeps statistics for this, and no tiles.

The distance is called strangeness, and above 1 a tile is unlike training. A trained network's own features do not
serve to measure it: they shrink whatever is new towards the two classes.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from monai_apps.networks.pretrained import as_arrays, as_tensors
from monai_apps.stats.signature import EncoderSignature

# Tiles are shrunk to about this side, and then halved from one scale to the next.
WORKING_PX = 64
SCALES = 4
# The unit of strangeness is the distance that this share of the validation tiles stay within...
FAMILIAR_SHARE = 0.95
# ...times this margin for new patients.
NEW_PATIENT_MARGIN = 1.4
# Features are measured this many tiles at a time, so that a slide's are never all copied.
CHUNK_TILES = 4096


def appearance_of(tiles: torch.Tensor) -> torch.Tensor:
    """Return a row for each tile (0 to 255): its mean colour, and at each scale the strength and shape of its detail.

    Stored bundles hold statistics of these numbers, so a change here is a new format version.
    """
    shrink_factor = max(1, tiles.shape[-1] // WORKING_PX)
    red, green, blue = F.avg_pool2d(tiles / 255, shrink_factor).unbind(1)
    image = torch.stack([(red + green + blue) / 3, red - green, blue - green], dim=1)
    columns = [image.mean((2, 3))]
    for _ in range(SCALES):
        blurred = F.avg_pool2d(image, kernel_size=3, stride=1, padding=1, count_include_pad=False)
        detail = (image - blurred).flatten(2)
        strength = detail.square().mean(2).sqrt() + 2e-3
        grey_detail = detail[:, :1] / strength[:, :1, None]
        evenness = grey_detail.abs().mean(2)
        skewness = grey_detail.pow(3).mean(2).asinh()
        columns += [strength.log(), evenness, skewness]
        image = F.avg_pool2d(image, 2)
    return torch.cat(columns, dim=1)


def appearance_tolerances() -> torch.Tensor:
    """Return, for each column of `appearance_of`, about what another JPEG quality or pyramid does to the same slide."""
    tolerances = [0.03, 0.03, 0.03]  # The mean colour.
    for scale in range(SCALES):
        grey_strength = 0.3 / (2 + scale)
        colour_strength = 0.75 / (2 + scale)
        evenness = 0.015
        skewness = 0.075
        tolerances += [grey_strength, colour_strength, colour_strength, evenness, skewness]
    return torch.tensor(tolerances)


def unit_of_strangeness(validation_distances: torch.Tensor) -> torch.Tensor:
    """Return the distance that is to count as a strangeness of 1."""
    return NEW_PATIENT_MARGIN * validation_distances.quantile(FAMILIAR_SHARE) + 1e-12


@dataclass(frozen=True)
class Familiarity:
    """The mean and covariance of the training tiles' appearance. The fields' names are keys in stored bundles."""

    mean: torch.Tensor
    whitening: torch.Tensor

    @classmethod
    def fit(cls, training: torch.Tensor, validation: torch.Tensor) -> "Familiarity":
        """Take the statistics from the training tiles' appearance, and the unit from the validation tiles'."""
        covariance = training.double().T.cov(correction=0)
        extra_variance = 0.02 * covariance.diag() + appearance_tolerances().square()
        covariance += extra_variance.diag()
        whitening = torch.linalg.cholesky(covariance).inverse().float().contiguous()
        unscaled = cls(training.mean(0), whitening)
        unit = unit_of_strangeness(unscaled.strangeness(validation))
        return replace(unscaled, whitening=whitening / unit)

    def strangeness(self, appearance: torch.Tensor) -> torch.Tensor:
        """Return each tile's Mahalanobis distance from the training tiles."""
        return ((appearance - self.mean) @ self.whitening.T).norm(dim=1)


@dataclass(frozen=True)
class FeatureFamiliarity:
    """The mean and spread of each feature in training, for features that come without pixels.

    Another encoder's features differ in the mean of nearly every one. The fields' names are keys in stored bundles.
    """

    feature_mean: torch.Tensor
    feature_scale: torch.Tensor

    @classmethod
    def fit(cls, training: torch.Tensor, validation: torch.Tensor) -> "FeatureFamiliarity":
        """Take the statistics from the training tiles' features, and the unit from the validation tiles'."""
        spread = training.std(0, correction=0)
        scale = 1 / (spread + 0.05 * spread.mean() + 1e-6)
        unscaled = cls(training.mean(0), scale)
        unit = unit_of_strangeness(unscaled.strangeness(validation))
        return replace(unscaled, feature_scale=scale / unit)

    def strangeness(self, features: torch.Tensor) -> torch.Tensor:
        """Return the length of each tile's standardised features."""
        chunks = features.split(CHUNK_TILES)
        return torch.cat([((chunk - self.feature_mean) * self.feature_scale).norm(dim=1) for chunk in chunks])


@dataclass(frozen=True)
class Familiarities:
    """What a bundle knows of its training tiles: their appearance, a frozen encoder's features of them, or both."""

    appearance: Familiarity | None
    features: FeatureFamiliarity | None = None
    signature: EncoderSignature | None = None

    @classmethod
    def from_tensors(cls, stored: dict[str, torch.Tensor]) -> "Familiarities":
        """Rebuild the statistics from the tensors in a bundle's `familiarity.pt`."""
        appearance = None
        if "mean" in stored:
            appearance = Familiarity(stored["mean"], stored["whitening"])
        features = None
        if "feature_mean" in stored:
            features = FeatureFamiliarity(stored["feature_mean"], stored["feature_scale"])
        return cls(appearance, features, EncoderSignature.from_stored(as_arrays(stored)))

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors for a bundle's `familiarity.pt`."""
        tensors: dict[str, torch.Tensor] = {}
        if self.appearance:
            tensors |= vars(self.appearance)
        if self.features:
            tensors |= vars(self.features)
        if self.signature:
            tensors |= as_tensors(self.signature.to_stored())
        return tensors

    def strangeness(self, appearance: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """Judge tiles by their appearance where both they and the bundle have one, and else by their features."""
        if self.appearance and appearance.numel():
            return self.appearance.strangeness(appearance)
        assert self.features
        return self.features.strangeness(features)
