"""How a constraint's points are scored."""

from torchcal.likelihoods.base import Likelihood
from torchcal.likelihoods.by_mean import Beta, Gamma, NegativeBinomial, Ordered, Tweedie, ZeroInflated
from torchcal.likelihoods.elliptical import Chi2, Gaussian, StudentT
from torchcal.likelihoods.independent import Binomial, Censored, Mixture, Pointwise, PointwiseStudentT, Poisson

__all__ = [
    "Beta",
    "Binomial",
    "Censored",
    "Chi2",
    "Gamma",
    "Gaussian",
    "Likelihood",
    "Mixture",
    "NegativeBinomial",
    "Ordered",
    "Pointwise",
    "PointwiseStudentT",
    "Poisson",
    "StudentT",
    "Tweedie",
    "ZeroInflated",
]
