"""How far a tile's colour and texture lie from those of training. It keeps a mean and a covariance, and no tiles.

A trained network's own features do not serve: they shrink whatever is new towards the two classes.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import torch.nn.functional as F

WORKING_PX, SCALES = 64, 4
# The unit of strangeness: the distance that this share of validation tiles stay within, and a margin for new patients.
FAMILIAR_SHARE, MARGIN = 0.95, 1.4
# Added to the spread of each look: about what another JPEG quality or pyramid does to the same slide.
TOLERANCES = [0.03] * 3 + [
    tolerance for scale in range(SCALES) for tolerance in (0.3 / (2 + scale), *[0.75 / (2 + scale)] * 2, 0.015, 0.075)
]


def appearance_of(tiles: torch.Tensor) -> torch.Tensor:
    """For tiles from 0 to 255: their mean colour, and at each scale the strength and shape of their detail.

    Stored bundles hold statistics of these numbers, so a change here is a new format version.
    """
    red, green, blue = F.avg_pool2d(tiles / 255, max(1, tiles.shape[-1] // WORKING_PX)).unbind(1)
    image = torch.stack([(red + green + blue) / 3, red - green, blue - green], 1)
    appearance = [image.mean((2, 3))]
    for _ in range(SCALES):
        detail = (image - F.avg_pool2d(image, 3, 1, 1, count_include_pad=False)).flatten(2)
        strength = detail.square().mean(2).sqrt() + 2e-3
        grey = detail[:, :1] / strength[:, :1, None]
        appearance += [strength.log(), grey.abs().mean(2), grey.pow(3).mean(2).asinh()]
        image = F.avg_pool2d(image, 2)
    return torch.cat(appearance, 1)


def unit_of(distances: torch.Tensor) -> torch.Tensor:
    """Of strangeness, from the validation tiles' distances."""
    return MARGIN * distances.quantile(FAMILIAR_SHARE) + 1e-12


@dataclass(frozen=True)
class Familiarity:
    mean: torch.Tensor
    whitening: torch.Tensor

    @classmethod
    def fit(cls, training: torch.Tensor, validation: torch.Tensor) -> "Familiarity":
        covariance = training.double().T.cov(correction=0)
        covariance += (0.02 * covariance.diag() + torch.tensor(TOLERANCES).square()).diag()
        unscaled = cls(training.mean(0), torch.linalg.cholesky(covariance).inverse().float().contiguous())
        return replace(unscaled, whitening=unscaled.whitening / unit_of(unscaled.strangeness(validation)))

    def strangeness(self, appearance: torch.Tensor) -> torch.Tensor:
        """A Mahalanobis distance; above 1 a tile is unlike training."""
        return ((appearance - self.mean) @ self.whitening.T).norm(dim=1)


@dataclass(frozen=True)
class FeatureFamiliarity:
    """For features that come without pixels. Another encoder's differ from these in the mean of nearly every one."""

    feature_mean: torch.Tensor
    feature_scale: torch.Tensor

    @classmethod
    def fit(cls, training: torch.Tensor, validation: torch.Tensor) -> "FeatureFamiliarity":
        spread = training.std(0, correction=0)
        unscaled = cls(training.mean(0), 1 / (spread + 0.05 * spread.mean() + 1e-6))
        return replace(unscaled, feature_scale=unscaled.feature_scale / unit_of(unscaled.strangeness(validation)))

    def strangeness(self, features: torch.Tensor) -> torch.Tensor:
        parts = features.split(4096)
        return torch.cat([((part - self.feature_mean) * self.feature_scale).norm(dim=1) for part in parts])


@dataclass(frozen=True)
class Familiarities:
    """What a bundle knows of its training tiles: their looks, a frozen encoder's features of them, or both."""

    appearance: Familiarity | None
    features: FeatureFamiliarity | None = None

    @classmethod
    def of(cls, stored: dict[str, torch.Tensor]) -> "Familiarities":
        def part(kind: Any) -> Any:
            names = [field.name for field in fields(kind)]
            return kind(*map(stored.get, names)) if names[0] in stored else None

        return cls(part(Familiarity), part(FeatureFamiliarity))

    @property
    def stored(self) -> dict[str, torch.Tensor]:
        return {name: value for part in (self.appearance, self.features) if part for name, value in vars(part).items()}

    def strangeness(self, appearance: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        if self.appearance and appearance.numel():
            return self.appearance.strangeness(appearance)
        assert self.features
        return self.features.strangeness(features)
