"""Elastic scattering against the tables of Frescox."""

import numpy as np
import reference


def test_frescox_tables():
    tables = [
        t for t in reference.load("reactions/other_codes/index.json") if "frescox" in t["file"] and "Ni78" in t["file"]
    ]
    assert len(tables) == 8
    for table in tables:
        degrees, expected = np.loadtxt(
            reference.path("reactions/other_codes") / table["file"], delimiter=",", skiprows=1
        ).T
        usable = expected > 1e-3
        model, values = reference.optical_model("dXS/dA", table["potential_MeV_fm"])
        predictor = model.bind(np.deg2rad(degrees[usable]), reference.meta_of(table))
        np.testing.assert_allclose(1000 * predictor(*values), expected[usable], rtol=1e-2)
