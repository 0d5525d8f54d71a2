"""The data sets that a fit does not believe."""

from collections.abc import Iterator
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.problem import Problem
from torchcal.reactions.global_fit.discrepancy import is_misnormalised
from torchcal.reactions.global_fit.likelihood import INFLATIONS, SOUND_INFLATIONS, RobustSets
from torchcal.reactions.global_fit.selection import described


def suspects(problem: Problem, theta: ArrayLike) -> list[tuple[str, float]]:
    """The data sets whose errors the fit had to inflate 4 times or more, or whose normalisation is far off.

    Each comes as a description and the likeliest factor on its errors, the worst first.

    Args:
        problem: Made of `constraint`s.
        theta: One point of its posterior, such as the mean.
    """
    if not _robust(problem):
        raise InputError('Suspect data sets are found by the "correlated" error model alone.')
    found = [suspect for number in _robust(problem) for suspect in _of_constraint(problem, number, theta)]
    return [(description, factor) for _, description, factor in sorted(found, reverse=True)]


def report(problem: Problem, theta: ArrayLike) -> str:
    """The power of the likelihood and the `suspects` of a `problem` at `theta`, as text. Other error models give ""."""
    if not _robust(problem):
        return ""
    powers = ", ".join(f"{problem.constraints[number].weight:.2g}" for number in _robust(problem))
    found = suspects(problem, theta)
    lines = [f"The likelihood has the power {powers}.", "Suspect data sets:" if found else "No data set is suspect."]
    lines += [f"  {what}, errors inflated {factor:g} times" if factor > 1 else f"  {what}" for what, factor in found]
    return "\n".join(lines)


def _robust(problem: Problem) -> list[int]:
    return [i for i, c in enumerate(problem.constraints) if isinstance(c.likelihood, RobustSets) and c.active.any()]


def _of_constraint(problem: Problem, number: int, theta: ArrayLike) -> Iterator[tuple[float, str, float]]:
    """Each with a measure of how bad it is."""
    evaluation = problem.evaluate(as_tensor(theta, problem.probes).reshape(1, problem.ndim))
    scoring = evaluation.score(next(group for group in evaluation.groups if number in group.numbers))
    likelihood = cast(RobustSets, scoring.likelihood)
    y, mean, cov = scoring.whole
    distances = likelihood.distances(likelihood.whitened(y, mean, cov))
    factors = INFLATIONS[as_numpy(likelihood.by_inflation(distances, *scoring.values)[0].argmax(-1))]
    owner = likelihood.points.arrays[0]
    log_ratios = as_numpy((y / mean[0]).abs().log())
    for i in np.unique(owner):
        data = problem.constraints[number].comparisons[i].data
        description = f"{described(data)}, {data.meta['quantity']}"
        if is_misnormalised(data, offset := float(np.median(log_ratios[owner == i]))):
            yield (
                factors[i] * np.exp(abs(offset)),
                f"{description}, {np.exp(offset):.3g} times the fit",
                float(factors[i]),
            )
        elif factors[i] not in SOUND_INFLATIONS:
            yield factors[i], description, float(factors[i])
