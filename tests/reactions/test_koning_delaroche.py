import numpy as np
import pytest
import torch
from scipy import stats

import torchcal as tc
from torchcal.reactions import ElasticXS, KoningDelaroche, Reaction, koning_delaroche, potentials

META = {"reaction": Reaction((208, 82), (1, 0)), "Elab": 14.0}


def test_it_starts_at_the_published_values():
    model, angles = KoningDelaroche(), np.deg2rad([20, 70, 140])
    assert {p.name: p.value.item() for p in model.params} == pytest.approx(koning_delaroche.PUBLISHED)
    fixed = KoningDelaroche("dXS/dA", []).bind(angles, META)()
    np.testing.assert_allclose(model.bind(angles, META)().detach(), fixed, rtol=2e-3)
    some = KoningDelaroche("dXS/dA", [tc.Parameter("d1_0", stats.norm(16, 1))]).bind(angles, META)
    np.testing.assert_allclose(some(16.0), fixed, rtol=2e-3)
    assert abs(some(14.0) / fixed - 1).max() > 0.05


def test_it_gives_the_measured_total_cross_section_of_lead():
    assert KoningDelaroche("sigma_total", []).bind([14.0], META)()[0] == pytest.approx(5.4, rel=0.03)


def test_misuse_is_named():
    with pytest.raises(tc.InputError, match="'V' is not a Koning"):
        KoningDelaroche("Ay", [tc.Parameter("V", stats.norm())]).bind([1.0], META)
    with pytest.raises(tc.InputError, match="neutrons and protons"):
        KoningDelaroche("dXS/dA", []).bind([1.0], META | {"reaction": Reaction((208, 82), (4, 2))})
    with pytest.raises(tc.InputError, match="The data are Ay"):
        KoningDelaroche("dXS/dA", []).bind([1.0], META | {"quantity": "Ay"})
    with pytest.raises(tc.InputError, match="IsobaricAnalogPN"):
        KoningDelaroche("dXS/dA", []).bind([1.0], META | {"ExIAS": 15.0})


def test_volume_integrals_and_radii_of_a_woods_saxon_well():
    R, a = 7.3, 0.6
    params = [tc.Parameter("V"), tc.Parameter("W")]
    model = ElasticXS("Ay", potentials.central, None, lambda w, V, W: ((V, R, a, W, R, a),), params)
    x = (np.pi * a / R) ** 2
    volume, rms = 4 * np.pi / 3 * R**3 * (1 + x) / 208, R * np.sqrt(0.6 + 1.4 * x)
    assert model.moments(META, 45.0, 3.0) == pytest.approx([45 * volume, 3 * volume, rms, rms], rel=1e-6)
    assert model.moments(META, np.array([40.0, 50.0]), 3.0).J_real == pytest.approx([40 * volume, 50 * volume])
    V = torch.tensor(45.0, dtype=torch.float64, requires_grad=True)
    real = model.moments(META, V, 0.0)
    assert real.rms_imaginary.isnan() and torch.autograd.grad(real.J_real, V)[0].item() == pytest.approx(volume)
