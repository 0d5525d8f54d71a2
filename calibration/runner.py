"""Repeats each design, and judges the coverage of its intervals over the whole grid."""

import importlib
import pkgutil
import warnings
import zlib
from collections import defaultdict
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
EVIDENT = 0.82  # a design has too few studies if it could measure this and pass
YES_OR_NO = 170  # studies that are enough, for an interval that each has only one of
FEWEST_POOLED = 3  # designs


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


_ALL = Design("All of these", lambda rng: {}, 0)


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
    def is_binary(self):
        return np.isin(self.shares, (0, 1)).all()

    @property
    def error(self):
        """A few studies that all cover do not show that the error is zero, so yes-or-no results get a binomial one."""
        variance = LEVEL * (1 - LEVEL) if self.is_binary else self.shares.var(ddof=1)
        return np.sqrt(variance / len(self.shares))

    def passing(self, grid_size):
        """The least and the greatest measured coverage that chance explains.

        A true coverage can be at only one limit, so each side gets the whole of Bonferroni's share.
        """
        chance = FALSE_ALARM / grid_size
        studies = len(self.shares)
        highest = 1 if self.interval in self.design.discrete else HIGHEST
        if self.is_binary:
            return stats.binom.ppf(chance, studies, LOWEST) / studies, stats.binom.isf(
                chance, studies, highest
            ) / studies
        allowance = stats.t.isf(chance, studies - 1) * self.error
        return LOWEST - allowance, highest + allowance

    def holds(self, grid_size):
        least, greatest = self.passing(grid_size)
        return least <= self.actual <= greatest

    def verdict(self, grid_size):
        if not self.holds(grid_size):
            return "**NO**"
        return "yes" if self.passing(grid_size)[0] > EVIDENT else "**too few**"


def pooled(coverages):
    """Each kind of interval over all the designs that have it, which shows a small fault that they share."""
    by_interval = defaultdict(list)
    for coverage in coverages:
        if coverage.interval not in coverage.design.discrete:
            by_interval[coverage.interval].append(coverage)
    return [
        Coverage(_ALL, interval, np.concatenate([c.shares for c in parts]), sum(c.flagged for c in parts))
        for interval, parts in by_interval.items()
        if len(parts) >= FEWEST_POOLED
    ]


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
        f"{c.actual:.1%} ± {100 * c.error:.1f} | {c.verdict(grid_size)} |"
        for c in coverages
    ]
    return "\n".join(lines)
