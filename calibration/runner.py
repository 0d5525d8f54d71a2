"""Repeats each design, and judges the coverage of its intervals over the whole grid."""

import importlib
import pkgutil
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import stats

import torchcal as tc

LEVEL = 0.95
LOWEST = 0.92
HIGHEST = 0.98
FALSE_ALARM = 0.01  # the chance that a grid whose intervals are all just inside those limits fails


@dataclass(frozen=True)
class Design:
    """One kind of study.

    Args:
        name: What is simulated. It also seeds the studies.
        study: `study(rng)` simulates and fits once. For each 95% interval, by name, it returns whether the truth was
            inside: a Boolean, an array of them across a function, or a probability.
        studies: How many `make calibration` runs.
        quick: How many the tests run, if any.
        discrete: The names of intervals for counts, which cannot help covering too often.
    """

    name: str
    study: Callable[[np.random.Generator], Mapping[str, object]]
    studies: int
    quick: int = 0
    discrete: tuple[str, ...] = ()


@dataclass(frozen=True)
class Coverage:
    design: Design
    interval: str
    shares: np.ndarray  # one for each study
    flagged: int  # studies that ended in a warning. They count like any other

    @property
    def actual(self):
        return self.shares.mean()

    @property
    def error(self):
        """A few studies that all cover do not show that the error is zero, so yes-or-no results get a binomial one."""
        is_binary = np.isin(self.shares, (0, 1)).all()
        variance = LOWEST * (1 - LOWEST) if is_binary else self.shares.var(ddof=1)
        return np.sqrt(variance / len(self.shares))

    def holds(self, grid_size):
        allowance = stats.t.isf(FALSE_ALARM / grid_size, len(self.shares) - 1) * self.error
        highest = 1 if self.interval in self.design.discrete else HIGHEST
        return LOWEST - allowance <= self.actual <= highest + allowance


def inside(truth, limits):
    lower, upper = limits
    return (np.asarray(lower) <= np.asarray(truth)) & (np.asarray(truth) <= np.asarray(upper))


def fields():
    """The modules of this folder that have `DESIGNS`, by name."""
    names = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]) if found.name != "__main__"]
    modules = {name: importlib.import_module(f"calibration.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "DESIGNS")}


def measure(design, studies):
    results = []
    flagged = 0
    for number in range(studies):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", tc.TorchcalWarning)
            results.append(design.study(np.random.default_rng([zlib.crc32(design.name.encode()), number])))
        flagged += any(issubclass(warning.category, tc.TorchcalWarning) for warning in caught)
    return [
        Coverage(design, interval, np.array([np.mean(result[interval]) for result in results]), flagged)
        for interval in results[0]
    ]


def table(coverages, grid_size):
    lines = ["| Design | Interval | Studies | Warned | Nominal | Actual | Holds |", "| --- " * 7 + "|"]
    lines += [
        f"| {c.design.name} | {c.interval} | {len(c.shares)} | {c.flagged} | {LEVEL:.0%} | "
        f"{c.actual:.1%} ± {100 * c.error:.1f} | {'yes' if c.holds(grid_size) else '**NO**'} |"
        for c in coverages
    ]
    return "\n".join(lines)
