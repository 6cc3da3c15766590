"""How far a tile's features lie from those of training. It keeps a mean and a covariance, and no patient's tiles."""

from dataclasses import dataclass, replace

import torch

COMPONENTS = 32
# The unit of strangeness: the distance that this share of validation tiles stay within, and a margin for new patients.
FAMILIAR_SHARE, MARGIN = 0.99, 1.25


@dataclass(frozen=True)
class Familiarity:
    mean: torch.Tensor
    axes: torch.Tensor
    variances: torch.Tensor
    """Along each of the main `axes`, and last that of every other direction."""
    limit: torch.Tensor

    @classmethod
    def fit(cls, training: torch.Tensor, validation: torch.Tensor) -> "Familiarity":
        mean = training.mean(0)
        _, singular, axes = torch.linalg.svd(training - mean, full_matrices=False)
        count, variances = max(1, min(COMPONENTS, len(axes) // 4)), singular.square() / len(training)
        rest = variances[count:].sum() / max(1, len(mean) - count)
        variances = torch.cat([variances[:count], rest[None]]) + 1e-6 * variances[0] + 1e-12
        unscaled = cls(mean, axes[:count].clone(), variances, torch.ones(()))
        return replace(unscaled, limit=MARGIN * unscaled.strangeness(validation).quantile(FAMILIAR_SHARE) + 1e-12)

    def strangeness(self, features: torch.Tensor) -> torch.Tensor:
        """A Mahalanobis distance; above 1 a tile is unlike training."""
        centred = features - self.mean
        along = centred @ self.axes.T
        rest = (centred - along @ self.axes).square().sum(1, keepdim=True)
        return (torch.cat([along.square(), rest], 1) / self.variances).sum(1).sqrt() / self.limit
