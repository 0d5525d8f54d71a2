"""The quick part of `make calibration`, and its judge."""

import numpy as np
import pytest
from scipy import stats

from calibration import exact
from calibration.runner import FALSE_ALARM, Coverage, Design, fields, measure, pooled

QUICK = [design for field in fields().values() for design in field.DESIGNS if design.quick]
INTERVALS_PER_DESIGN = 3  # about


@pytest.mark.parametrize("design", QUICK, ids=lambda design: design.name)
def test_the_intervals_cover(design):
    coverages = measure(design, design.quick)
    assert {c.interval: c.actual for c in coverages if not c.holds(INTERVALS_PER_DESIGN * len(QUICK))} == {}


@pytest.mark.parametrize(
    ("half_width", "discrete", "holds"), [(1.96, (), True), (1.5, (), False), (3, (), False), (3, ("z",), True)]
)
def test_the_judge_knows_a_narrow_interval_and_a_wide_one(half_width, discrete, holds):
    design = Design("normal", lambda rng: {"z": np.abs(rng.normal(size=50)) < half_width}, 100, discrete=discrete)
    (coverage,) = measure(design, design.studies)
    assert coverage.holds(100) == holds


def coverage_of(shares):
    return Coverage(Design("made up", None, len(shares)), "z", np.asarray(shares, dtype=float), 0)


def test_a_few_studies_decide_nothing():
    assert coverage_of([1, 0.5, 1, 0.75]).verdict(100) == coverage_of([1] * 40).verdict(100) == "**too few**"
    assert coverage_of(np.arange(200) % 20 > 0).verdict(100) == "yes"


def test_pooling_shows_a_fault_that_no_design_shows_alone():
    parts = [coverage_of(np.arange(150) % 7 > 0)] * 6
    assert parts[0].holds(100) and not pooled(parts)[0].holds(100)


@pytest.mark.parametrize("studies", [10, 150])
def test_yes_or_no_results_at_a_limit_seldom_raise_an_alarm(studies):
    hits = np.arange(studies + 1)
    fails = [not coverage_of(np.arange(studies) < count).holds(100) for count in hits]
    assert all(stats.binom.pmf(hits, studies, truth) @ fails <= FALSE_ALARM / 100 for truth in (0.92, 0.98))


def test_the_reference_posterior_is_exact():
    law = stats.loggamma(2)
    draws = exact.by_importance(np.random.default_rng(0), lambda z: law.logpdf(z).sum(1), np.ones(2))
    assert np.mean(draws < law.ppf(0.025)) == pytest.approx(0.025, abs=4 * np.sqrt(0.025 / exact.DRAWS))
