import json

import numpy as np
import pytest
import torch
from reference import beyond
from scipy import integrate, stats

import torchcal as tc
from torchcal.reactions import (
    ChapelHill89,
    ElasticXS,
    KoningDelaroche,
    Reaction,
    WhiteheadLimHolt,
    Workspace,
    chapel_hill,
    dispersive,
    koning_delaroche,
    load_ensemble,
    potentials,
    whitehead_lim_holt,
)

ANGLES = np.deg2rad([20.0, 50.0, 110.0])
PROTONS = {"reaction": Reaction((120, 50), (1, 1)), "Elab": 18.0}


@pytest.mark.parametrize("target", [(16, 8), (48, 20), (120, 50)])
def test_the_microscopic_potential_creates_no_flux(target):
    reaction = Reaction(target, (1, 0))
    central, _ = whitehead_lim_holt.arguments(Workspace(reaction, reaction.kinematics(1.0)))
    assert (potentials.central(torch.linspace(0, 15, 50), *central).imag <= 0).all()


@pytest.mark.parametrize("form", [ChapelHill89, WhiteheadLimHolt])
def test_each_form_stacks_and_gives_the_total_cross_section_of_lead(form):
    model = form("sigma_total")
    data = tc.Dataset([14.0, 45.0], [5.4, 4.4], 0.1, meta={"reaction": Reaction((208, 82), (1, 0))})
    problem = tc.Problem([tc.Constraint([tc.Comparison(data, model)])])
    np.testing.assert_allclose(problem.predict([p.value.item() for p in model.params])[0], data.y, rtol=0.15)
    assert "for each solve" not in str(problem)


@pytest.mark.parametrize(
    ("form", "target", "Elab"),
    [
        (KoningDelaroche, (90, 40), 300.0),
        (KoningDelaroche, (12, 6), 14.0),
        (ChapelHill89, (90, 40), 5.0),
        (WhiteheadLimHolt, (244, 94), 9.0),
    ],
)
def test_outside_its_range_a_form_warns(form, target, Elab):
    with pytest.warns(tc.RangeWarning, match="was published for"):
        form("sigma_total", []).bind([Elab], {"reaction": Reaction(target, (1, 0))})


def test_the_coulomb_radius_may_depend_on_parameters():
    forms, Rc = ("dXS/dA", potentials.central, potentials.spin_orbit), tc.Parameter("Rc", stats.norm(6.2, 0.2))
    expected = ElasticXS(*forms, koning_delaroche.arguments, [], 6.6).bind(ANGLES, PROTONS)()
    for params, radius in (([], Rc), ([Rc], Rc), ([Rc], lambda workspace, Rc: Rc)):
        model = ElasticXS(*forms, lambda workspace, *_: koning_delaroche.arguments(workspace), params, radius)
        data = [tc.Dataset(ANGLES, expected, 0.1, meta=PROTONS | {"Elab": Elab}) for Elab in (18.0, 20.0)]
        problem = tc.Problem([tc.Constraint([tc.Comparison(d, model) for d in data])])
        np.testing.assert_allclose(problem.predict([6.6])[0][:3], expected, rtol=2e-3)
    assert np.abs(problem.predict([6.0])[0][:3] / expected - 1).max() > 0.02


@pytest.mark.parametrize("nested", [False, True])
def test_an_ensemble_is_propagated_and_serves_as_a_prior(tmp_path, nested):
    coefficients = ChapelHill89.form.coefficients
    samples = np.random.default_rng(0).normal(1, 0.01, (40, 22)) * list(chapel_hill.PUBLISHED.values())
    for i, sample in enumerate(samples):
        flat, groups = {c.key: value for c, value in zip(coefficients.values(), sample, strict=True)}, {}
        for key, value in flat.items():
            groups.setdefault(key.split("_")[0], {})[key.partition("_")[2]] = value
        (tmp_path / str(i)).mkdir()
        (tmp_path / f"{i}/parameters.json").write_text(json.dumps(groups if nested else flat))
    ensemble = load_ensemble(tmp_path)
    np.testing.assert_array_equal(ensemble.samples, samples)
    draws = ensemble.model().bind(ANGLES, PROTONS)(*samples.T)
    one = ChapelHill89("dXS/dA", [], fixed=dict(zip(coefficients, samples[11], strict=True))).bind(ANGLES, PROTONS)()
    np.testing.assert_allclose(draws[11], one, rtol=2e-3)

    data = tc.Dataset(ANGLES, one, 0.05 * one, meta=PROTONS)
    problem = tc.Problem([tc.Constraint([tc.Comparison(data, ensemble.model())])], priors=[ensemble.prior])
    expected = stats.multivariate_normal(samples.mean(0), np.cov(samples.T)).logpdf(samples[:3])
    np.testing.assert_allclose(problem.log_prior(samples[:3]), expected, atol=0.02)  # for the slack on ties
    (tmp_path / "7/parameters.json").write_text("{}")
    with pytest.raises(tc.InputError, match=r"7/parameters\.json.*lacks"):
        load_ensemble(tmp_path)


@pytest.mark.parametrize("free", [[], ["rc"]])
def test_another_model_takes_the_whole_potential(free):
    elastic = ChapelHill89("dXS/dA", ChapelHill89.form.parameters(free), fixed={"rc_0": 0.9})
    values = [1.3] * len(free)
    radius = (1.3 if free else 1.24) * 120 ** (1 / 3) + 0.9
    np.testing.assert_allclose(
        ElasticXS("dXS/dA", *elastic.potential).bind(ANGLES, PROTONS)(*values),
        elastic.bind(ANGLES, PROTONS)(*values),
        rtol=1e-12,
    )
    deuterons, orbital = {"reaction": Reaction((120, 50), (2, 1)), "Elab": 22.0}, tc.reactions.Orbital(1, 2, 1.5)
    carried, by_hand = (
        tc.reactions.TransferXS("dXS/dA", *potential, orbital=orbital).bind(ANGLES, deuterons)(*values)
        for potential in (elastic.potential, (*elastic.potential[:4], radius))
    )
    np.testing.assert_allclose(carried, by_hand, rtol=4e-3)  # the residual nucleus is a little larger


def test_coefficients_that_are_tied_still_give_a_prior():
    samples = np.random.default_rng(0).normal(1, 0.01, (40, 22))
    samples[:, 1] = samples[:, 0]
    ensemble = tc.reactions.Ensemble(ChapelHill89, samples * list(chapel_hill.PUBLISHED.values()))
    comparison = tc.Comparison(tc.Dataset(ANGLES, np.ones(3), 1.0, meta=PROTONS), ensemble.model())
    draws = tc.Problem([tc.Constraint([comparison])], priors=[ensemble.prior]).sample_prior(200, 0)
    assert np.corrcoef(draws[:, :2].T)[0, 1] > 0.999


def test_the_dispersive_potential_against_frescox():
    case, meta, angles = beyond("dispersive_n_Pb208")
    V0, lam, Av, Bv, As, Bs, Cs = case["energy_dependence"].values()

    def arguments(workspace):
        x = workspace.kinematics.Elab - case["E_Fermi_MeV"]
        return (x, V0, lam, 7.288, 0.68, Av, Bv, As, Bs, Cs, 7.406, 0.55), (5.8, 6.399, 0.59)

    model = ElasticXS("dXS/dA", dispersive.central, potentials.spin_orbit, arguments, [])
    for row in case["energies"]:
        np.testing.assert_allclose(
            1000 * model.bind(angles, meta | {"Elab": row["Elab_MeV"]})(), row["dXS_dA_mb_sr"], rtol=2e-3
        )
    assert dispersive.fermi_energy(meta["reaction"]) == pytest.approx(case["E_Fermi_MeV"], abs=0.01)


@pytest.mark.parametrize("x", [-30.0, 0.05, 9.0, 180.0])
def test_the_dispersion_integral_against_quadpack(x):
    def absorption(x):
        return 15 * x**2 / (x**2 + 12**2) * np.exp(-0.02 * abs(x))

    expected = integrate.quad(absorption, -2000, 2000, weight="cauchy", wvar=x, limit=400)[0] / np.pi
    assert [v.item() for v in dispersive.surface(x, 15.0, 12.0, 0.02)] == pytest.approx(
        [absorption(x), expected], abs=1e-6
    )
    values = torch.tensor([x, 15.0, 12.0, 0.02], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda v: dispersive.surface(*v)[1], values)
