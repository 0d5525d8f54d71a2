"""Distributions and covariances that move with covariates."""

from torchcal.conditional.covariance.model import ConditionalCovariance
from torchcal.conditional.slope.model import MarginalSlope
from torchcal.conditional.transformation.model import TransformationModel

__all__ = ["ConditionalCovariance", "MarginalSlope", "TransformationModel"]
