"""The quick part of `make calibration`, and its judge."""

import numpy as np
import pytest

from calibration.runner import Design, fields, measure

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
