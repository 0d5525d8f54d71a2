"""Against mgcv, on identical model matrices and penalties."""

import numpy as np
import pytest
import reference
from scipy import sparse

from torchcal.smoothing import Penalty, reml

FEW = [
    "binomial_menarche_probit",
    "binomial_pima",
    "gaussian_mcycle",
    "gaussian_mcycle_adaptive",
    "gaussian_quakes_tensor",
    "poisson_seatbelts",
]
MANY = ["gaussian_groups120", "gaussian_milk_cows"]


def case(name):
    facts = reference.load("smoothing/reml/cases.json")["cases"][name]
    data = np.load(reference.path(f"smoothing/reml/{name}.npz"))
    X = sparse.csr_array((data["X_data"], data["X_indices"], data["X_indptr"]), shape=tuple(data["X_shape"]))
    values = np.split(data["S_values"], np.cumsum(data["S_size"] ** 2)[:-1])
    penalties = [Penalty(S.reshape(k, k), s) for S, k, s in zip(values, data["S_size"], data["S_start"], strict=True)]
    arguments = X, data["y"], penalties, facts["family"], facts["link"], data["weights"], data["offset"]
    return arguments, facts["fits"], data


@pytest.mark.parametrize("name", FEW + MANY)
def test_the_fit_at_mgcvs_smoothing_parameters_is_mgcvs(name):
    arguments, fits, data = case(name)
    for kind, answer in fits.items():
        fit = reml(*arguments, log_lambda=data[f"{kind}_log_sp"], select=False)
        assert fit.score == pytest.approx(answer["reml"], abs=1e-5)
        np.testing.assert_allclose(fit.fitted, data[f"{kind}_fitted"], rtol=0, atol=1e-6)
        np.testing.assert_allclose(fit.edf, data[f"{kind}_edf"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", FEW + MANY)
def test_selection_is_no_worse_than_mgcvs(name):
    arguments, fits, _ = case(name)
    fit = reml(*arguments)
    assert fit.converged and abs(fit.gradient).max() < 1e-3
    assert fit.score <= (fits["efs"]["reml"] if name in MANY else min(f["reml"] for f in fits.values())) + 0.01
