"""A problem on some of its points."""

import numpy as np

from torchcal.problem import Problem


def restricted(problem: Problem, is_kept: np.ndarray) -> Problem:
    """`is_kept` has an entry for every point of every constraint. Points that were masked stay so."""
    parts = zip(problem.constraints, problem.split(is_kept), strict=True)
    return problem.with_constraints([constraint.masked(constraint.split(own)) for constraint, own in parts])
