"""The reaction models against each other, closed forms and their own limits."""

import copy

import dill
import mpmath
import numpy as np
import pytest
import torch
from scipy import integrate, linalg, optimize, special, stats

import torchcal as tc
from torchcal.reactions import CoupledXS, ElasticXS, InelasticXS, Level, Orbital, Reaction, TransferXS, potentials
from torchcal.reactions.kinematics import ALPHA, HBARC, stripping_channel
from torchcal.reactions.solvers import coupled

ANGLES = np.deg2rad(np.arange(20.0, 175, 15))
BAND = [Level(0, 0, 1), Level(1.37, 2, 1), Level(4.12, 4, 1)]
FORMS = (potentials.central, potentials.spin_orbit)
N, P, D, ALPHA_PARTICLE = (1, 0), (1, 1), (2, 1), (4, 2)


def beam(projectile, Elab, target=(24, 12)):
    return {"reaction": Reaction(target, projectile, relativistic=False), "Elab": Elab}


def well(workspace, V=48.0, W=6.0):
    depth = V * workspace.reaction.projectile.A**0.8
    return (depth, 3.4, 0.65, W / 6, 3.4, 0.65, W, 3.7, 0.55), (5.5, 2.9, 0.6)


def value(kind, quantity, meta, arguments=well, x=None, **options):
    x = x if x is not None else ANGLES if quantity in tc.reactions.quantities.ANGULAR else [meta["Elab"]]
    return kind(quantity, *FORMS, arguments, [], **options).bind(x, meta)()


@pytest.mark.parametrize(
    ("projectile", "quantities"), [(N, ["Ay", "sigma_total", "S1"]), (ALPHA_PARTICLE, []), (D, ["T21"])]
)
def test_no_deformation_gives_the_spherical_model(projectile, quantities):
    meta = beam(projectile, 12.0)
    for quantity in ("dXS/dA", *quantities):
        rotor = value(CoupledXS, quantity, meta, levels=BAND[:2], deformation={2: 0.0})
        atol = 2e-3 * (quantity in ("Ay", "T21"))
        np.testing.assert_allclose(rotor, value(ElasticXS, quantity, meta), rtol=2e-3, atol=atol)


@pytest.mark.parametrize(("projectile", "quantity"), [(N, "Ay"), (P, "dXS/dA"), (ALPHA_PARTICLE, "sigma"), (D, "T20")])
def test_weak_coupling_gives_one_step(projectile, quantity):
    meta = beam(projectile, 14.0)
    rotor = value(CoupledXS, quantity, meta, levels=BAND[:2], level=1, deformation={2: 1e-5})
    one_step = value(InelasticXS, quantity, meta, level=BAND[1], deformation=1e-5)
    np.testing.assert_allclose(rotor, one_step, rtol=2e-3, atol=2e-3 * (quantity in ("Ay", "T20")))


@pytest.mark.parametrize("Elab", [0.8, 3.0, 9.0])
def test_flux_is_conserved_whichever_levels_are_open(Elab):
    options = {"arguments": lambda w: well(w, W=1e-13), "levels": BAND, "deformation": {2: 1.4, 4: -0.2}}
    options |= {"step": 0.1, "matching_radius": 18.0, "lmax": 16}
    meta = beam(N, Elab)
    levels = [value(CoupledXS, "sigma", meta, level=i, **options)[0] for i in range(3)]
    assert [sigma > 0 for sigma in levels] == [level.energy < Elab for level in BAND]
    assert sum(levels) == pytest.approx(value(CoupledXS, "sigma_total", meta, **options)[0], rel=1e-9)


def test_flux_is_conserved_with_coulomb_excitation():
    options = {"arguments": lambda w: well(w, W=0.0), "levels": BAND[:2], "deformation": {2: 1.4}}
    meta = beam(P, 6.0)
    assert value(CoupledXS, "sigma_absorption", meta, **options) == 0
    model = CoupledXS("sigma", *FORMS, options.pop("arguments"), [], level=1, **options)
    waves = model.bind([6.0], meta).for_priors.observables[0].waves
    S = waves([]).reshape(len(waves.channels.J), -1)[:, :-1] + torch.eye(1, waves.channels.l.shape[1])
    np.testing.assert_allclose((S.abs() ** 2).sum(1), 1, atol=1e-10)


@pytest.mark.parametrize("projectile", [N, P])
def test_closed_channels_need_no_room_on_the_grid(projectile):
    """At 30 fm a closed channel has died away, so how it is matched no longer matters."""
    options = {"levels": BAND[:2], "deformation": {2: 1.4}, "coulomb_moments": {}, "rtol": 1e-5}
    meta = beam(projectile, 1.1)
    far = value(CoupledXS, "sigma_absorption", meta, matching_radius=60.0, **options)
    np.testing.assert_allclose(value(CoupledXS, "sigma_absorption", meta, **options), far, rtol=2e-5)


def test_an_octupole_in_plane_waves():
    """For U = V exp(−r²/4), the Born amplitude is the Fourier transform of −δ U′ Y_λ."""
    meta, level = beam(N, 20.0), Level(3.0, 3, -1)
    model = InelasticXS(
        "dXS/dA", lambda r: 1e-5 * torch.exp(-(r**2) / 4), None, lambda w: ((),), [], level=level, deformation=0.7
    )
    before = meta["reaction"].kinematics(20.0)
    k_out = before.k * np.sqrt(1 - 3.0 / before.Ecm)
    q = np.sqrt(before.k**2 + k_out**2 - 2 * before.k * k_out * np.cos(ANGLES))
    r = np.linspace(0, 14, 1401)
    radial = integrate.simpson(0.7e-5 * r**3 / 2 * np.exp(-(r**2) / 4) * special.spherical_jn(3, q[:, None] * r), x=r)
    expected = (before.mu / (2 * np.pi * HBARC**2)) ** 2 * k_out / before.k * 4 * np.pi * radial**2
    np.testing.assert_allclose(model.bind(ANGLES, meta)(), expected / 100, rtol=1e-3)


def test_pure_coulomb_excitation_follows_the_classical_orbit():
    """Alder and Winther's first-order formula, symmetrised, is right to about 1/η² (here η = 28)."""
    meta, level, moment = beam((16, 8), 40.0, (86, 36)), Level(0.4, 2, 1), 30.0
    angles = np.deg2rad([60.0, 110.0, 160.0])
    model = InelasticXS(
        "dXS/dA", lambda r: 0 * r, None, lambda w: ((),), [], level=level, deformation=0, coulomb_moment=moment
    )
    before = meta["reaction"].kinematics(40.0)
    k_out = before.k * np.sqrt(1 - 0.4 / before.Ecm)
    eta_out = before.eta * before.k / k_out
    a, xi = before.eta / k_out, eta_out - before.eta
    w = np.linspace(-9, 9, 40001)
    expected = []
    for angle in angles:
        e = 1 / np.sin(angle / 2)
        r = e * np.cosh(w) + 1
        direction = (np.cosh(w) + e + 1j * np.sqrt(e**2 - 1) * np.sinh(w)) / r
        orbit = [
            integrate.simpson(np.exp(1j * xi * (e * np.sinh(w) + w)) * direction**m / r**2, x=w) for m in (-2, 0, 2)
        ]
        total = sum(
            abs(special.sph_harm_y(2, m, np.pi / 2, 0) * I) ** 2 for m, I in zip((-2, 0, 2), orbit, strict=True)
        )
        f = 4 * np.pi**2 / 125 * total / np.sin(angle / 2) ** 4
        expected.append((8 * ALPHA * before.mu / (HBARC * before.k)) ** 2 * moment**2 / a**2 * f)
    np.testing.assert_allclose(model.bind(angles, meta)(), np.array(expected) / 100, rtol=5e-3)


@pytest.mark.parametrize(
    ("orbital", "binding", "A"),
    [
        ((1, 0, 0.5), 0.5, 10),
        ((0, 0, 0.5), 30.0, 40),
        ((0, 2, 1.5), 0.2, 16),
        ((0, 7, 7.5), 2.5, 208),
        ((3, 0, 0.5), 1.9, 208),
    ],
)
def test_the_bound_state_against_a_matrix_eigenproblem(orbital, binding, A):
    nodes, l, j = orbital
    meta = beam(D, 12.0, (A, {10: 4, 16: 8, 40: 20, 208: 82}[A]))
    model = TransferXS(
        "dXS/dA", *FORMS, well, [], orbital=Orbital(*orbital), binding=binding, spectroscopic_factor=0.64
    )
    state = model.bound_state(meta)
    M = meta["reaction"].masses[1]
    strength = 2 * M * (1 - M / stripping_channel(model.workspace_in(meta), binding).reaction.masses[1]) / HBARC**2
    h, R = 0.01, 1.25 * A ** (1 / 3)
    r = h * np.arange(1, 12000)
    f = special.expit((R - r) / 0.65)
    rest = l * (l + 1) / (strength * r**2) - 2 * 6 * f * (1 - f) / (0.65 * r) * (j * (j + 1) - l * (l + 1) - 0.75)

    def solve(depth):
        off = np.full(len(r) - 1, -1 / (strength * h**2))
        return linalg.eigh_tridiagonal(rest - depth * f - 2 * off[0], off, select="i", select_range=(nodes, nodes))

    depth = optimize.brentq(lambda depth: solve(depth)[0][0] + binding, 20, 120, xtol=1e-7)
    u, x = np.abs(solve(depth)[1][:, 0]) / np.sqrt(h), np.sqrt(strength * binding) * r[1600]
    anc = u[1600] / (2 / np.pi * x * special.spherical_kn(l, x))
    np.testing.assert_allclose(state, [depth, anc, 0.8 * anc, np.sqrt(h * (u * r) @ (u * r))], rtol=1e-3)


def test_spins_scale_a_transfer_and_the_mass_table_gives_its_binding():
    meta, options = beam(D, 10.0, (25, 12)), {"orbital": Orbital(1, 0, 0.5), "excitation": 1.809}
    two, three = (value(TransferXS, "sigma", meta, spins=(2.5, J), **options) for J in (2, 3))
    assert two / three == pytest.approx(5 / 7)
    given = value(TransferXS, "sigma", meta, spins=(2.5, 2), orbital=options["orbital"], binding=11.0931 - 1.809)
    assert given == pytest.approx(two, rel=1e-3)


def test_wave_functions_solve_the_equation_and_join_their_asymptotic_form():
    meta = beam(P, 15.0)
    kinematics = meta["reaction"].kinematics(15.0)
    waves = ElasticXS("dXS/dA", *FORMS, well, [], 3.8, rtol=1e-5).partial_waves(meta)
    r = np.array([0.03, 1.234, 3.5, 7.77, 13.0, 41.0])
    u = waves.wave_functions(r[::-1])[:, ::-1]
    np.testing.assert_allclose(np.exp(2j * waves.phase_shift), waves.S)
    central, spin_orbit = well(tc.reactions.Workspace(meta["reaction"], kinematics))
    for i in (0, 1, 4):
        l, j = waves.l[i], waves.j[i]

        def rhs(x, y, l=l, j=j):
            x = torch.tensor(x, dtype=torch.float64)
            U = FORMS[0](x, *central) + (j * (j + 1) - l * (l + 1) - 0.75) * FORMS[1](x, *spin_orbit)
            U = (U + potentials.charged_sphere(x, 12, 3.8)).item()
            return [y[1], (l * (l + 1) / x.item() ** 2 + 2 * kinematics.mu * U / HBARC**2 - kinematics.k**2) * y[0]]

        exact = integrate.solve_ivp(rhs, (1e-3, 41), [1e-3 + 0j, l + 1], "DOP853", r, rtol=1e-8).y[0]
        H = complex(*(f(int(l), kinematics.eta, kinematics.k * 41) for f in (mpmath.coulombg, mpmath.coulombf)))
        np.testing.assert_allclose(u[i], exact / exact[-1] * 0.5j * (H.conjugate() - waves.S[i] * H), atol=1e-4)


def test_transmission_coefficients_of_draws_their_table_and_their_gradient():
    V, W = tc.Parameter("V", stats.norm(48, 2)), tc.Parameter("W", stats.norm(6, 1))
    model, meta = ElasticXS("sigma_reaction", *FORMS, well, [V, W]), beam(N, 2.0)
    depths = np.array([46.0, 48.0, 51.0])
    table = model.transmission_table(meta, [0.5, 2.0], depths, 6.0)
    assert list(table) == ["draw", "Elab", "Ecm", "l", "j", "T"] and table.draw.is_monotonic_increasing
    k = np.array([meta["reaction"].kinematics(energy).k for energy in (0.5, 2.0)])
    sums = (table["T"] * (table.j + 0.5)).groupby([table.draw, table.Elab]).sum().unstack().to_numpy()
    np.testing.assert_allclose(np.pi / k**2 * sums / 100, model.bind([0.5, 2.0], meta)(depths, 6.0), rtol=2e-3)
    depth = torch.tensor(48.0, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(model.partial_waves(meta, depth, 6.0).transmission[2], depth)
    below, above = model.partial_waves(meta, np.array([47.99, 48.01]), 6.0).transmission[:, 2]
    assert slope.item() == pytest.approx((above - below) / 0.02, rel=2e-3)


def test_a_rotors_transmission_coefficients_sum_to_its_absorption():
    model, meta = CoupledXS("sigma_absorption", *FORMS, well, [], levels=BAND[:2], deformation={2: 1.4}), beam(N, 3.0)
    waves = model.partial_waves(meta)
    total = np.pi / meta["reaction"].kinematics(3.0).k ** 2 * (waves.j + 0.5) @ waves.transmission
    assert total / 100 == pytest.approx(model.bind([3.0], meta)()[0], rel=2e-3)
    assert (waves.transmission < 1 - np.abs(waves.S) ** 2)[:5].all()


def joint_problem():
    """Every kind of model, on one potential."""
    priors = {"V": (48, 0.5), "W": (6, 0.2), "delta": (1.2, 0.05), "S": (0.7, 0.1), "R": (3.6, 0.03), "Rc": (3.8, 0.05)}
    V, W, delta, S, R, Rc = (tc.Parameter(name, stats.norm(*prior)) for name, prior in priors.items())
    rotor = {"levels": BAND[:2], "deformation": {2: delta}}

    def made(kind, quantity="dXS/dA", **options):
        return kind(quantity, *FORMS, well, [V, W], Rc, rtol=1e-2, **options)

    models = [
        (made(ElasticXS), P),
        (made(ElasticXS, "iT11"), D),
        (made(ElasticXS), D),
        (made(InelasticXS, level=BAND[1], deformation=delta), P),
        (made(TransferXS, orbital=Orbital(0, 2, 2.5), spectroscopic_factor=S, well=(R, 0.65, 6)), D),
        (made(CoupledXS, **rotor), P),
        (made(CoupledXS, level=1, **rotor), P),
        (made(CoupledXS, "Ay", level=1, **rotor), P),
    ]
    angles = np.deg2rad([40.0, 70.0, 130.0])
    found = [tc.Comparison(tc.Dataset(angles, [0.01] * 3, 0.02, meta=beam(p, 12.0)), model) for model, p in models]
    return tc.Problem([tc.Constraint(found)]), found


@pytest.fixture(scope="module")
def joint():
    return joint_problem()


def test_in_a_problem_the_levels_of_a_rotor_share_one_solve(joint, monkeypatch):
    problem, found = joint
    point = dict(zip(problem.names, problem.sample_prior(1, 0)[0], strict=True))
    alone = np.concatenate([c.predictor(*(point[p.name] for p in c.params)) for c in found])
    calls = []
    monkeypatch.setattr(coupled, "coupled_wave", lambda *x, solve=coupled.coupled_wave: calls.append(1) or solve(*x))
    scale = np.where(np.repeat([c.model.quantity == "dXS/dA" for c in found], 3), alone, 1.0)
    assert np.abs((problem.predict(list(point.values()))[0] - alone) / scale).max() < 2e-2
    assert len(calls) == 1
    assert problem.verify(list(point.values())) == []


def test_gradients_and_curvatures_match_finite_differences(joint):
    problem, _ = joint
    theta = torch.tensor(problem.sample_prior(2, 0), requires_grad=True)
    directions = torch.randn(3, 24, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def projected(theta):
        return problem.predict(theta)[0].abs().log() @ directions.T

    assert torch.autograd.gradcheck(projected, theta, eps=1e-5, atol=1e-6, rtol=1e-5)
    assert torch.autograd.gradgradcheck(projected, theta[:1], eps=1e-5, atol=1e-4, fast_mode=True)


def test_copies_single_precision_and_bad_rows(joint):
    problem, _ = joint
    theta = problem.sample_prior(1, 0)[0]
    expected = problem.log_likelihood(theta)
    assert dill.loads(dill.dumps(problem, recurse=True)).log_likelihood(theta) == expected
    assert copy.deepcopy(problem).float().log_likelihood(theta) == pytest.approx(expected, rel=1e-2)
    assert problem.log_likelihood([theta, theta * np.nan]) == pytest.approx([expected, -np.inf])


def test_functions_that_write_in_place_spoil_nothing():
    def writes(r, V):
        r -= 3.4
        return -V * torch.sigmoid(-r / 0.65)

    def deformation(workspace, V):
        V /= 40
        return {2: V}

    def levels(central, deformation):
        V = tc.Parameter("V", stats.norm(48, 0.1))
        model = CoupledXS(
            "sigma_total", central, None, lambda w, V: ((V,),), [V], levels=BAND[:2], deformation=deformation
        )
        return model.bind([5.0], beam(N, 5.0))(48.0)

    clean = levels(lambda r, V: -V * potentials.woods_saxon(r, 3.4, 0.65), lambda w, V: {2: V / 40})
    assert levels(writes, deformation) == pytest.approx(clean, rel=1e-9)


def test_an_excitation_function_crosses_the_threshold():
    below, above = value(InelasticXS, "sigma", beam(N, 2.0), x=[1.0, 2.0], level=BAND[1], deformation=1.0)
    assert below == 0 < above


def test_transmission_far_below_the_barrier_converges_on_a_short_grid():
    meta = beam(P, 0.3, (120, 50))
    ours, fine = (ElasticXS("sigma_reaction", *FORMS, well, [], rtol=rtol).partial_waves(meta) for rtol in (1e-3, 1e-5))
    np.testing.assert_allclose(ours.transmission[:5], fine.transmission[:5], rtol=1e-3)
    assert 0 < ours.transmission[0] < 1e-20 and ours.l[-1] < 12


ROTOR = {"levels": BAND, "deformation": {2: 1.0}}
ONE_STEP = {"level": BAND[1], "deformation": 1.0}
TRANSFER = {"orbital": Orbital(0, 2, 2.5)}
BAD = {
    "ground-state band": lambda: value(CoupledXS, "dXS/dA", beam(N, 9.0), **ROTOR | {"levels": BAND[::2]}),
    "ground state first": lambda: value(CoupledXS, "dXS/dA", beam(N, 9.0), **ROTOR | {"levels": BAND[1:]}),
    "index into levels": lambda: value(CoupledXS, "dXS/dA", beam(N, 9.0), level=4, **ROTOR),
    "maps even multipoles": lambda: value(CoupledXS, "dXS/dA", beam(N, 9.0), **ROTOR | {"deformation": {3: 1.0}}),
    "leave level at 0": lambda: value(CoupledXS, "sigma_total", beam(N, 9.0), level=1, **ROTOR),
    "even-even target": lambda: value(CoupledXS, "dXS/dA", beam(N, 9.0, (27, 13)), **ROTOR),
    "NaN or infinite": lambda: value(CoupledXS, "dXS/dA", beam(N, 9.0), **ROTOR | {"deformation": {2: np.nan}}),
    "below the threshold of the level": lambda: value(InelasticXS, "dXS/dA", beam(N, 1.0), **ONE_STEP),
    "natural parity": lambda: value(InelasticXS, "dXS/dA", beam(N, 9.0), **ONE_STEP | {"level": Level(1, 2, -1)}),
    "level at 4.12 MeV": lambda: value(InelasticXS, "dXS/dA", beam(N, 9.0) | {"Ex": 4.12}, **ONE_STEP),
    "Start at": lambda: value(InelasticXS, "dXS/dA", beam(P, 60.0), x=[0.0], level=Level(0.04, 2, 1), deformation=1),
    "needs a deuteron": lambda: value(TransferXS, "dXS/dA", beam(P, 9.0), **TRANSFER),
    "not bound": lambda: value(TransferXS, "dXS/dA", beam(D, 9.0), excitation=8.0, **TRANSFER),
    "give spins": lambda: value(TransferXS, "dXS/dA", beam(D, 9.0, (25, 12)), **TRANSFER),
    "Use TransferXS": lambda: value(ElasticXS, "dXS/dA", beam(D, 9.0) | {"ejectile": P}),
    "not keV": lambda: Level(1454, 2, 1),
    "Give the full one": lambda: value(TransferXS, "sigma", beam(D, 9.0), well=(1.25, 0.65, 6), **TRANSFER),
    "j = l ± 0.5": lambda: Orbital(0, 2, 0.5),
    "parity of 1 or -1": lambda: Level(1.0, 2, "+"),
    "projectile of spin 1": lambda: value(ElasticXS, "T20", beam(P, 9.0)),
    "defined for neutrons": lambda: value(ElasticXS, "S0", beam(P, 9.0)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises(tc.InputError, match=message):
        BAD[message]()
