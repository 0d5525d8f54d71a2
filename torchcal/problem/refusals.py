"""Error models that a problem cannot compile."""

from collections.abc import Sequence

import numpy as np

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.problem.predictions import Placed


def refuse_unused_errors(placed: Placed) -> None:
    constraint = placed.constraint
    likelihood = constraint.likelihood
    for term in constraint.terms:
        if (likelihood.is_pointwise and term.kind != "diag") or not likelihood.uses_errors:
            reason = "scores each point alone" if term.kind != "diag" else "sets its own spread"
            raise InputError(
                f"{likelihood} {reason}, so it cannot use the term {term} in constraint {placed.number}. Sample that "
                "error instead: model | tf.scale(p) for a normalisation, model + Model(...) for a shift or a shape, "
                "or a Parameter with shape= for one value at each point."
            )
    if likelihood.uses_errors or not constraint.statistical:
        return
    for c in placed.comparisons:
        if as_numpy(c.data.y_err).any():
            raise InputError(
                f"{likelihood} sets its own spread, but {placed.labels[c]} has y_err. Pass statistical=False."
            )


def refuse_singular(
    singular: np.ndarray, varying: np.ndarray, correlated: np.ndarray, placed: Sequence[Placed]
) -> None:
    if not singular.size:
        return
    for p in placed:
        for c, points in p.points_of.items():
            bad = np.intersect1d(points, singular)
            if not (bad := np.setdiff1d(bad, varying)).size:
                continue
            if np.isin(bad, correlated).all():
                cause = "its matrices and modes do not add up to a positive definite matrix"
            else:
                origin = (
                    "the dataset reports zero statistical error" if p.constraint.statistical else "statistical=False"
                )
                cause = f"{origin} and no term covers {len(bad)} of its points, the first at index {bad[0] - points[0]}"
            raise InputError(
                f"The covariance of constraint {p.number} is singular on {p.labels[c]}: {cause}. "
                "Give y_err, or add a noise term such as T.noise(log_eps) or a fixed Term."
            )
