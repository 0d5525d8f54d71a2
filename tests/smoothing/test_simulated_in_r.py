"""Against mgcv's fits of simulated data, which mgcv/regenerate.R writes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from torchcal.smoothing import GAM

DATA, ROWS, NUMBERS = (pd.read_csv(Path(__file__).parent / f"mgcv/{name}.csv") for name in ("data", "rows", "numbers"))
TERMS = {
    "tensor": "surface ~ te(x, z, bs='cr')",
    "interaction": "surface ~ s(x, bs='cr') + s(z, bs='cr') + ti(x, z, bs='cr')",
    "thin_plate": "surface ~ s(x, z)",
    "slopes": "curves ~ s(x, bs='cr') + re(g) + re(g, by=x)",
    "cyclic": "cycle ~ s(x, period=1)",
    "location_scale": {"loc": "uneven ~ s(x, bs='cr')", "scale": "~ s(z, bs='cr')"},
}
PRODUCTS = ("tensor", "interaction")
RESPONSES = {
    "negative_binomial": "count",
    "gamma": "cost",
    "tweedie": "catch",
    "beta": "share",
    "student_t": "wild",
    "ordered": "grade",
    "multinomial": "kind",
    "cox": "Surv(time, event)",
}


@pytest.mark.parametrize("name", [*TERMS, *RESPONSES])
def test_the_predictor_its_errors_and_the_familys_numbers(name):
    gam = (GAM(TERMS[name]) if name in TERMS else GAM(f"{RESPONSES[name]} ~ s(x, bs='cr')", name)).fit(DATA)
    theirs = ROWS[ROWS.name == name]
    rows = DATA[: len(theirs)]

    def errors(unconditional):
        return np.ptp(gam.interval(rows, 2 * stats.norm.cdf(1) - 1, link=True, unconditional=unconditional), axis=0) / 2

    # The programs differ in their knots and in how they weigh a product's margins, and not in the model.
    assert_allclose((gam.predict(rows, link=True) - theirs.eta) / theirs.se, 0, atol=0.2 if name in PRODUCTS else 0.05)
    # For t errors mgcv takes the expected information, and we the observed.
    tolerance = 0.2 if name in (*PRODUCTS, "student_t") else 0.08
    assert_allclose(errors(unconditional=True), theirs.unconditional, rtol=tolerance)
    if name != "ordered":  # ours always count the cuts' uncertainty
        assert_allclose(errors(unconditional=False), theirs.se, rtol=tolerance)
    if name in RESPONSES:
        assert_allclose(list(gam.family_parameters().values()), NUMBERS.value[NUMBERS.name == name], rtol=0.02)
