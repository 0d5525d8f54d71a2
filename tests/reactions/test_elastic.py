import copy

import dill
import numpy as np
import pytest
import torch
from reference import CENTRAL, SPIN_ORBIT, optical_model
from scipy import integrate, stats

import torchcal as tc
from torchcal.reactions import ElasticXS, Reaction, potentials, rutherford

POTENTIAL = dict(
    zip(
        CENTRAL + SPIN_ORBIT,
        [48.0, 4.1, 0.67, 2.0, 4.2, 0.6, 7.0, 4.4, 0.54, 5.5, 3.4, 0.59, -0.1, 3.4, 0.59],
        strict=True,
    ),
    Rc=4.4,
)
ANGLES = np.deg2rad(np.arange(10.0, 175, 8))
NEUTRON, PROTON = ({"reaction": Reaction((40, 20), (1, Z)), "Elab": 20.0} for Z in (0, 1))


def bound(quantity="dXS/dA", x=ANGLES, meta=PROTON, changes=None, **options):
    model, values = optical_model(quantity, POTENTIAL | (changes or {}), **options)
    return model.bind(x, meta), values


@pytest.mark.parametrize("meta", [NEUTRON, PROTON])
def test_a_real_potential_is_unitary(meta):
    real = {"Wv": 0.0, "Wd": 0.0, "Wso": 0.0}
    predictor, values = bound(meta=meta, changes=real)
    np.testing.assert_allclose(np.abs(predictor.s_matrix(*values)), 1, atol=1e-12)
    assert abs(bound("sigma_reaction", [20.0], meta, real)[0](*values)) < 1e-12


def test_total_is_elastic_plus_reaction_at_each_energy():
    cosines, weights = np.polynomial.legendre.leggauss(40)
    (total, values), (reaction, _) = (
        bound(q, [5.0, 20.0], NEUTRON, rtol=1e-6) for q in ("sigma_total", "sigma_reaction")
    )
    elastic = [
        2 * np.pi * weights @ bound("dXS/dA", np.arccos(cosines), NEUTRON | {"Elab": E}, rtol=1e-6)[0](*values)
        for E in (5, 20)
    ]
    np.testing.assert_allclose(total(*values) - reaction(*values), elastic, rtol=1e-5)


def test_a_weak_potential_gives_the_born_approximation():
    model = ElasticXS("dXS/dA", lambda r, V: V * torch.exp(-(r**2) / 4), None, lambda w: ((1e-4,),), [])
    kinematics, r = NEUTRON["reaction"].kinematics(20.0), np.linspace(0, 15, 2001)
    q = tc.reactions.momentum_transfer(ANGLES, kinematics.k)[:, None]
    amplitude = (
        2 * kinematics.mu / 197.327**2 * integrate.simpson(1e-4 * np.exp(-(r**2) / 4) * r * np.sin(q * r) / q, x=r)
    )
    np.testing.assert_allclose(model.bind(ANGLES, NEUTRON)(), amplitude**2 / 100, rtol=1e-3)


def test_far_below_the_barrier_scattering_is_rutherfords():
    meta = {"reaction": Reaction((208, 82), (16, 8)), "Elab": 4.0}
    predictor, values = bound(meta=meta)
    np.testing.assert_allclose(predictor(*values), rutherford(ANGLES, meta["reaction"].kinematics(4.0)), rtol=1e-9)


def test_rtol_holds_across_the_prior_and_beyond_it():
    (predictor, values), (exact, _) = bound(spread=0.07), bound(spread=0.07, rtol=1e-6)
    draws = (values * (1 + 0.07 * np.random.default_rng(0).normal(size=(200, 15)).clip(-2.5, 2.5))).T
    assert (np.abs(predictor(*draws) / exact(*draws) - 1).max(1) > 1e-3).mean() <= 0.01
    distant = {"Rv": 14.0, "av": 1.5, "ad": 0.1}
    expected, values = bound(changes=distant, rtol=1e-6)
    np.testing.assert_allclose(predictor(*values), expected(*values), rtol=1e-3)


def fit_problem(quantity="dXS/dA", priors=None, wrap=False, **settings):
    V, a = (tc.Parameter(name, None if priors else stats.norm(*p)) for name, p in (("V", (48, 2)), ("a", (0.65, 0.03))))

    def arguments(workspace, V, a):
        return (V, 4.1, a, 2.0, 4.1, a, 7.0, 4.4, 0.54), (5.5, 3.4, 0.59)

    model = ElasticXS(quantity, potentials.central, potentials.spin_orbit, arguments, [V, a], **settings)
    y = ElasticXS(quantity, potentials.central, potentials.spin_orbit, arguments, [V, a], rtol=1e-6).bind(
        ANGLES, PROTON
    )(47.0, 0.66)
    if wrap:
        native = model.bind(ANGLES, PROTON)
        model = tc.Model(lambda x, *values: native(*values), model.params)
    data = tc.Dataset(ANGLES, y, 0.05 * np.abs(y), meta=PROTON)
    return tc.Problem([tc.Constraint([tc.Comparison(data, model)])], priors and [([V, a], priors)])


@pytest.mark.parametrize("quantity", ["dXS/dRuth", "Ay"])
def test_first_and_second_derivatives_of_a_fit(quantity):
    p = fit_problem(quantity)
    theta = torch.tensor(p.sample_prior(2, seed=0), requires_grad=True)
    assert torch.autograd.gradcheck(p.log_posterior, theta)
    assert torch.autograd.gradgradcheck(p.log_posterior, theta)
    np.testing.assert_allclose(
        p.log_posterior(theta.detach()), [p.log_posterior(row) for row in theta.detach()], rtol=1e-10
    )


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("joint", [None, stats.multivariate_normal([48, 0.65], [4, 0.03**2])])
def test_joint_priors_and_predictors_inside_other_models(joint, wrap):
    p = fit_problem(priors=joint, wrap=wrap)
    assert p.chi2([47.0, 0.66]) < len(ANGLES) * (1e-3 / 0.05) ** 2
    assert torch.autograd.gradcheck(
        p.log_likelihood, torch.tensor([[48, 0.6]], dtype=torch.float64, requires_grad=True)
    )


def test_copies_and_single_precision():
    p = fit_problem()
    expected = p.log_posterior([48, 0.65])
    assert dill.loads(dill.dumps(p, recurse=True)).log_posterior([48, 0.65]) == expected
    assert copy.deepcopy(p).float().log_posterior([48, 0.65]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("setting", [{"lmax": 5}, {"step": 0.8}, {"matching_radius": 9.5}])
def test_own_settings_reach_the_solver_and_warn_if_coarse(setting):
    ((name, value),) = setting.items()
    with pytest.warns(tc.AccuracyWarning, match=f"{name}={value} may be too coarse"):
        predictor, _ = bound(spread=0.01, **setting)
    assert getattr(predictor.grids[0], name) == pytest.approx(value)


def test_a_fit_on_too_coarse_a_grid_has_not_converged():
    with pytest.warns(tc.AccuracyWarning):
        p = fit_problem(lmax=7)
    with pytest.warns(tc.ConvergenceWarning, match="solver.*is off by"):
        assert not tc.find_map(p).converged


BAD = {
    "radians.*np.deg2rad": lambda: bound(x=np.rad2deg(ANGLES)),
    "infinite at an angle of 0": lambda: bound(x=[0.0, 1.0]),
    "not died away at the matching radius.*Raise matching_radius": lambda: bound(spread=0.01, matching_radius=6.0),
    "not died away.*nuclear part alone": lambda: ElasticXS("dXS/dA", lambda r: 29 / r, None, lambda w: ((),), []).bind(
        ANGLES, PROTON
    ),
    "not died away.*diffuseness": lambda: bound(spread=0.01, changes={"av": -0.6}),
    "NaN or infinite": lambda: bound(spread=0.01)[0](*[np.nan] * 15),
    "Elab": lambda: bound(meta={"reaction": PROTON["reaction"]}),
    "positive number of MeV": lambda: bound(meta=PROTON | {"Elab": -1.0}),
    "in MeV and lengths in fm": lambda: bound(meta=PROTON | {"Elab": 2e7}, spread=0.01),
    "no Rutherford": lambda: bound("dXS/dRuth", meta=NEUTRON),
    "infinite, as both are charged": lambda: bound("sigma_total", [20.0]),
    "not one of": lambda: bound("dxs"),
    "mass number first": lambda: Reaction((20, 40), (1, 0)),
    "No mass is tabulated": lambda: Reaction((400, 20), (1, 0)),
    "projectile, target": lambda: Reaction((40, 20), (1, 0), masses=(1.008, 39.96)),
    "spins 0, ½ and 1": lambda: bound(meta=PROTON | {"reaction": Reaction((40, 20), (7, 3))}),
    "one tuple of arguments": lambda: ElasticXS("dXS/dA", potentials.woods_saxon, None, lambda w: (4.0, 0.6), []).bind(
        ANGLES, PROTON
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises(tc.InputError, match=message):
        BAD[message]()


def test_a_potential_that_overflows_far_away_and_single_precision_values():
    def naive(r, W, a):
        growth = torch.exp((r - 4) / a)
        return -4j * W * growth / (1 + growth) ** 2

    def value(potential, W):
        model = ElasticXS("dXS/dA", potential, None, lambda w, W: ((W, 0.12),), [tc.Parameter("W", stats.norm(8, 1))])
        return model.bind(ANGLES, PROTON)(W)

    expected = value(lambda r, W, a: -1j * W * potentials.surface(r, 4, a), 8.0)
    np.testing.assert_allclose(value(naive, torch.tensor(8.0)), expected, rtol=1e-9)


def test_too_few_waves_do_not_send_the_matching_radius_far_out():
    def arguments(workspace):
        return ((30.0, 5.4, 0.66, 8.0, 5.4, 0.66, 2.0, 5.7, 0.53),)

    def radius(**options):
        model = ElasticXS("dXS/dA", potentials.central, None, arguments, [], **options)
        meta = {"reaction": Reaction((90, 40), (1, 0)), "Elab": 96.0}
        return model.bind(np.deg2rad([10.0, 40, 70]), meta).grids[0].matching_radius

    with pytest.warns(tc.AccuracyWarning, match="lmax=20"):
        assert radius(lmax=20) < 1.5 * radius()
