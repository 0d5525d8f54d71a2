import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import torchcal as tc
from torchcal.smoothing import GAM


def series(rho, rows=1000):
    x = np.linspace(0, 1, rows)
    noise = lfilter([1], [1, -rho], np.random.default_rng(0).normal(size=rows))
    return pd.DataFrame({"x": x, "y": np.sin(4 * x) + noise})


def test_errors_that_drift_fail_the_verdict_until_they_are_modelled():
    frame = series(0.25)  # 8 standard errors, where the check needs 3.7
    with pytest.warns(tc.TorchcalWarning, match="ar1="):
        assert not GAM("y ~ s(x)").fit(frame).converged
    assert GAM("y ~ s(x)").fit(frame, ar1=True).converged


def test_independent_rows_pass_in_any_order():
    frame = series(0)
    assert GAM("y ~ s(x)").fit(frame).converged
    assert GAM("y ~ s(x)").fit(frame.sort_values("y")).converged
