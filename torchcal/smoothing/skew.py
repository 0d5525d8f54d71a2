"""The check that random effects are known well enough to be held at their mode.

A group with little data, such as two binary outcomes, has a skewed posterior, and its mode is not its mean. With many
such groups the other coefficients are biased, while their standard errors go on shrinking. Averaging each row's slope
over the uncertainty of its effects, and taking one Newton step, gives about that bias.
"""

import numpy as np

from torchcal.arrays import as_numpy, as_tensor
from torchcal.penalised.penalties import entries_of
from torchcal.smoothing.estimation import Estimate
from torchcal.smoothing.families.base import Observations

_MATERIAL_BIAS = 0.75  # in standard errors, at which a 95% interval covers 88%


def skew(found: Estimate, data: Observations) -> list[str]:
    """The message, if the bias is material in any coefficient that is not random."""
    response, predictors, fit = found
    matrix = predictors.matrix
    is_random = np.repeat([basis.kind == "random" for basis in matrix.bases], [basis.size for basis in matrix.bases])
    if not is_random.any() or response.name == "gaussian" or predictors.is_long:  # whose groups are large
        return []
    bias = np.where(is_random, 0, np.abs(_shift(found, data, is_random)) / fit.covariance_diagonal(True) ** 0.5)
    if not bias.max() > _MATERIAL_BIAS:
        return []
    return [
        f"The groups have too little data each for this method, which biases {matrix.describe(int(bias.argmax()))} by "
        f"about {bias.max():.1f} standard errors, and may shrink the spread between groups. Sample the model instead, "
        "by tc.sample(gam.pyro_model, args=(frame,))."
    ]


def _shift(found: Estimate, data: Observations, is_random: np.ndarray) -> np.ndarray:
    """Of each coefficient, if the random ones were integrated out."""
    response, predictors, fit = found
    noise = as_tensor(fit.scale, data.weights)
    eta = predictors.at(fit.coef)
    penalty = entries_of(predictors.matrix.penalties(), len(is_random))
    prior = np.bincount(penalty.row, np.exp(as_numpy(fit.log_lambda))[penalty.axis] * penalty.value, len(is_random))

    pull = np.zeros(len(is_random))
    for number, (X, (slope, curvature)) in enumerate(
        zip(predictors.sparse, response.scores(eta, data, noise), strict=True)
    ):
        squares = X[:, is_random].power(2)
        precision = squares.T @ as_numpy(curvature) + prior[is_random] / fit.scale  # of each effect, given the others
        sd = as_tensor(np.sqrt(squares @ (1 / precision)), slope)
        above, below = (
            response.scores([*eta[:number], eta[number] + step, *eta[number + 1 :]], data, noise)[number][0]
            for step in (sd, -sd)
        )
        pull += X.T @ as_numpy((above + below) / 2 - slope)
    return fit.covariance().times(pull)
