"""Compound scattering, natural elements, averages over energy, and accuracy far below the barrier."""

import numpy as np
import pytest
import torch
from exfor_text import entry, subentry
from reference import beyond, fixed_potential
from scipy import integrate, special, stats

import torchcal as tc
from torchcal.reactions import (
    CoupledXS,
    ElasticXS,
    InelasticXS,
    KoningDelaroche,
    Level,
    Reaction,
    potentials,
    read_exfor,
)

ANGLES = np.deg2rad(np.arange(20.0, 165, 10))
IRON = {"reaction": Reaction((56, 26), (1, 0)), "Elab": 2.5}
LEVELS = [Level(0, 0, 1), Level(0.847, 2, 1), Level(2.085, 4, 1)]
FORMS = (potentials.central, potentials.spin_orbit)


def well(workspace, Wd=6.5):
    return (52.5, 4.59, 0.67, 0.3, 4.59, 0.67, Wd, 4.86, 0.53), (5.8, 3.94, 0.59)


def value(quantity, x=ANGLES, meta=IRON, **options):
    return ElasticXS(quantity, *FORMS, well, [], **options).bind(x, meta)()


def problem_of(model, x, y, meta=IRON):
    return tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset(x, y, 0.03 * np.abs(y), meta=meta), model)])])


def test_compound_elastic_scattering_against_coh():
    case, meta, angles = beyond("compound_elastic_n_Fe56_2.5MeV")
    levels = [Level(level["Ex_MeV"], level["spin"], level["parity"]) for level in case["levels"]]

    def millibarns(quantity, x, compound):
        return 1000 * ElasticXS(quantity, *fixed_potential(case["potential"]), [], compound=compound).bind(x, meta)()

    np.testing.assert_allclose(
        millibarns("dXS/dA", angles, levels), case["coh"]["shape_plus_compound_mb_sr"][0], rtol=2e-3
    )
    part = millibarns("sigma_elastic", [2.5], levels) - millibarns("sigma_elastic", [2.5], False)
    assert part == pytest.approx(case["coh"]["level_sigma_mb"][0], rel=2e-3)


@pytest.mark.parametrize(("A", "spin", "parity"), [(56, 0, 1), (57, 0.5, -1), (55, 2.5, -1)])
def test_with_no_other_level_all_that_is_absorbed_returns(A, spin, parity):
    meta, compound = {"reaction": Reaction((A, 26), (1, 0)), "Elab": 0.7}, [Level(0, spin, parity)]
    cosines, weights = special.roots_legendre(20)
    elastic = 2 * np.pi * weights @ value("dXS/dA", np.arccos(cosines), meta, compound=compound)
    assert elastic == pytest.approx(value("sigma_total", [0.7], meta)[0], rel=2e-3)
    assert abs(value("sigma_reaction", [0.7], meta | {"nonelastic": True}, compound=compound)[0]) < 5e-3


def test_the_compound_part_dilutes_the_analysing_power_and_ends_at_10_mev():
    ratio = value("dXS/dA") / value("dXS/dA", compound=LEVELS)
    np.testing.assert_allclose(value("Ay", compound=LEVELS), value("Ay") * ratio, rtol=1e-9)
    with_it, without = (value("sigma_elastic", [2.5, 14.0], compound=c) for c in (LEVELS, False))
    assert with_it[0] > without[0] + 0.5 and with_it[1] == without[1]
    with pytest.warns(tc.AccuracyWarning, match="end at 2.085 MeV"):
        value("dXS/dA", meta=IRON | {"Elab": 6.0}, compound=LEVELS)


@pytest.mark.parametrize("compound", [LEVELS, "fitted"])
def test_a_fit_at_low_energy_recovers_the_absorption(compound):
    model = ElasticXS(
        "dXS/dA", *FORMS, well, [tc.Parameter("Wd", stats.norm(5, 1), bounds=(0, None))], compound=compound
    )
    problem = problem_of(model, ANGLES, value("dXS/dA", compound=LEVELS))
    mode = tc.find_map(problem)
    assert mode.converged and abs(mode.theta[0] - 6.5) < 2 * mode.covariance[0, 0] ** 0.5
    assert torch.autograd.gradcheck(
        problem.log_likelihood, torch.tensor(mode.theta[None], requires_grad=True), atol=1e-4
    )


def test_a_problem_is_refused_until_compound_says_what_to_do():
    y, Wd = np.ones(len(ANGLES)), [tc.Parameter("Wd", stats.norm(6, 0.5))]
    light = CoupledXS("dXS/dA", *FORMS, well, Wd, levels=LEVELS[:2], deformation={2: 1.0})
    for model in (ElasticXS("Ay", *FORMS, well, Wd), KoningDelaroche("dXS/dA", []) + light, light):
        with pytest.raises(tc.InputError, match="compound="):
            problem_of(model, ANGLES, y)
    heavy = CoupledXS("dXS/dA", *FORMS, well, [], levels=LEVELS[:1], deformation={2: 1.0}, rtol=0.1)
    with pytest.raises(tc.InputError, match="compound="):
        problem_of(heavy, ANGLES, y, {"reaction": Reaction((184, 74), (1, 0)), "Elab": 6.0})
    problem_of(ElasticXS("dXS/dA", *FORMS, well, Wd, compound=False), ANGLES, y)
    problem_of(ElasticXS("sigma_total", *FORMS, well, Wd), [2.5], [3.0])
    problem_of(ElasticXS("dXS/dA", *FORMS, well, Wd), ANGLES, y, IRON | {"reaction": Reaction((56, 26), (1, 1))})


@pytest.mark.parametrize(
    ("kind", "levels"),
    [
        (ElasticXS, {"compound": LEVELS}),
        (InelasticXS, {"level": LEVELS[1], "deformation": 1.0}),
        (CoupledXS, {"levels": LEVELS[:2], "deformation": {2: 1.0}}),
    ],
)
def test_levels_serve_one_target(kind, levels):
    model = kind("dXS/dA", *FORMS, well, [], rtol=0.1, **levels)
    model.bind(ANGLES, IRON)
    with pytest.raises(tc.InputError, match="already serve 56Fe"):
        model.bind(ANGLES, IRON | {"reaction": Reaction((54, 26), (1, 0))})


def test_natural_uranium():
    assert [round(share, 4) for share, _ in Reaction((0, 92), (1, 0)).isotopes] == [0.0001, 0.0072, 0.9927]


def test_one_fitted_part_serves_one_energy():
    model = ElasticXS("dXS/dA", *FORMS, well, [tc.Parameter("Wd", stats.norm(6, 0.5))], compound="fitted")
    analysing = ElasticXS("Ay", *FORMS, well, model.params[:1], compound=model.compound)

    def problem(*pairs):
        data = [tc.Dataset(ANGLES, np.ones(len(ANGLES)), 0.1, meta=IRON | {"Elab": E}) for _, E in pairs]
        return tc.Problem([tc.Constraint([tc.Comparison(d, m) for d, (m, _) in zip(data, pairs, strict=True)])])

    assert problem((model, 2.5), (analysing, 2.5)).ndim == 4
    another = ElasticXS("dXS/dA", *FORMS, well, model.params[:1], compound="fitted")
    assert problem((model, 2.5), (another, 3.0)).ndim == 7
    with pytest.raises(tc.InputError, match="a model for each"):
        problem((model, 2.5), (model, 3.0))


def test_a_predictor_inside_another_function_is_checked_too():
    meta, Wd = IRON | {"Elab": 20.0}, [tc.Parameter("Wd", stats.norm(6, 0.5))]

    def complaints(meta, **options):
        predictor = ElasticXS("dXS/dA", *FORMS, well, Wd, **options).bind(ANGLES, meta)
        return problem_of(tc.Model(lambda x, Wd: 2 * predictor(Wd), Wd), ANGLES, np.ones(len(ANGLES))).verify([6.0])

    assert complaints(meta) == []
    with pytest.warns(tc.AccuracyWarning):
        assert "inside another function" in complaints(meta, lmax=4)[0]
    assert "compound=" in complaints(IRON)[0]


def test_a_natural_element_is_the_sum_over_its_isotopes():
    def of(quantity, A, projectile=(1, 1)):
        return KoningDelaroche(quantity, []).bind(ANGLES, {"reaction": Reaction((A, 29), projectile), "Elab": 16.0})()

    light, heavy = 0.6915 * of("dXS/dA", 63), 0.3085 * of("dXS/dA", 65)
    np.testing.assert_allclose(of("dXS/dA", 0), light + heavy, rtol=1e-4)
    np.testing.assert_allclose(of("Ay", 0), (light * of("Ay", 63) + heavy * of("Ay", 65)) / (light + heavy), atol=1e-4)
    meta = {"reaction": Reaction((0, 29), (1, 1)), "Elab": 16.0}
    ratio = (light + heavy) / tc.reactions.rutherford(ANGLES, meta["reaction"].kinematics(16.0))
    model = KoningDelaroche("dXS/dRuth", [tc.Parameter("d1_0", stats.norm(16, 1))])
    np.testing.assert_allclose(problem_of(model, ANGLES, ratio, meta).predict([16.0])[0], ratio, rtol=2e-3)
    with pytest.raises(tc.InputError, match="needs one isotope"):
        model.partial_waves(meta)


def test_legendre_coefficients_sum_to_the_cross_section():
    orders = np.arange(20)
    coefficients = value("legendre", orders, compound=LEVELS)
    series = np.polynomial.legendre.legval(np.cos(ANGLES), coefficients)
    np.testing.assert_allclose(series, value("dXS/dA", compound=LEVELS), rtol=2e-3)
    np.testing.assert_allclose(
        value("legendre_ratio", [1, 2], compound=LEVELS), coefficients[1:3] / coefficients[0], rtol=2e-3
    )


def test_a_mass_that_is_not_tabulated_is_estimated_with_a_note():
    known, unknown = Reaction((132, 50), (1, 0)), Reaction((150, 50), (1, 0))
    assert known.notes == () and "estimate" in unknown.notes[0]
    # These neutrons are bound by a few MeV at most.
    assert 0 < (known.masses[1] + 18 * known.masses[0] - unknown.masses[1]) / 18 < 4


def test_fluctuations_are_averaged_by_energy_and_not_by_points(tmp_path):
    energy = np.sort(np.r_[np.linspace(1, 3, 1500), np.linspace(1.499, 1.501, 1500)])
    sigma = 4 + np.sin(700 * energy) + 20 / (1 + ((energy - 1.5) / 1e-4) ** 2)
    table = {"EN KEV": list(1000 * energy), "DATA B": list(sigma), "ERR-S PER-CENT": [2.0] * len(energy)}
    (tmp_path / "a.x4").write_text(entry(subentry(table, reaction="(20-CA-40(N,TOT),,SIG)")))
    (measured,) = read_exfor(tmp_path).measurements
    averaged = measured.averaged(5)
    np.testing.assert_allclose(averaged.y, 4, rtol=0.02)
    assert len(averaged.y) == 5 and (np.abs(averaged.y - 4) < 4 * averaged.statistical_err).all()
    np.testing.assert_array_equal(averaged.averaged(5).y, averaged.y)


def test_far_below_the_barrier_absorption_is_its_first_order_integral():
    """A weak imaginary potential absorbs (2μ/ħ²k³) 4π Σ (2l + 1) ∫ W F² dr."""
    reaction, r = Reaction((144, 62), (4, 2), relativistic=False), np.linspace(2, 30, 281)
    kinematics = reaction.kinematics(5.0)
    W = 1e-4 * np.exp(-(((r - 12) / 1.5) ** 2))
    F = np.array([tc.reactions.coulomb_waves(25, kinematics.eta, kinematics.k * x).F for x in r])
    integral = integrate.simpson(W * (F**2 @ (2 * np.arange(26) + 1)), x=r)
    expected = 8 * np.pi * kinematics.mu / (197.327**2 * kinematics.k**3) * integral / 100
    model = ElasticXS(
        "sigma_reaction", lambda r: -1e-4j * torch.exp(-(((r - 12) / 1.5) ** 2)), None, lambda w: ((),), [], 2.0
    )
    assert expected < 1e-15 and model.bind([5.0], {"reaction": reaction})()[0] == pytest.approx(
        expected, rel=1e-3, abs=0
    )


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_rtol_holds_over_a_random_sweep(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        projectile = [(1, 0), (1, 1), (2, 1), (3, 2), (4, 2), (12, 6)][rng.integers(6)]
        A, Z = [(16, 8), (58, 28), (90, 40), (144, 62), (208, 82)][rng.integers(5)]
        R, a = 1.2 * A ** (1 / 3) + 0.3 * projectile[0] ** (1 / 3), rng.uniform(0.45, 0.8)
        barrier = 1.44 * projectile[1] * Z / (R + 2) or 1.0
        Elab = barrier * np.exp(rng.uniform(np.log(0.1), np.log(5)))
        arguments = (
            (45 * min(projectile[0], 4), R, a, rng.uniform(0.5, 20), R, a, rng.uniform(0, 10), R, a),
            (5, R - 1, 0.6),
        )
        meta = {"reaction": Reaction((A, Z), projectile)}

        def predictor(arguments=arguments, Elab=Elab, meta=meta, **options):
            return ElasticXS("sigma_reaction", *FORMS, lambda w: arguments, [], **options).bind([Elab], meta)

        ours = predictor()
        grid = ours.grids[0]
        radius = min(grid.matching_radius + 25, 200)
        fine = predictor(step=max(grid.step / 5, radius / 19000), matching_radius=radius, lmax=grid.lmax + 25)
        assert ours()[0] == pytest.approx(fine()[0], rel=1e-3, abs=0), (meta, Elab)
