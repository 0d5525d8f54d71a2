"""Each model with spin against the same physics computed the long way round."""

import numpy as np
import pytest
import torch
from brute_force_reactions import (
    HBARC,
    Beam,
    Well,
    harmonics,
    observables,
    one_step,
    sphere,
    spin_orbit_matrix,
)
from scipy import integrate, linalg, special

from torchcal.reactions import (
    CoupledXS,
    ElasticXS,
    InelasticXS,
    Level,
    Orbital,
    Reaction,
    TransferXS,
    dispersive,
    potentials,
)

FORMS = (potentials.central, potentials.spin_orbit)
NUCLEON = Well(V=50.0, Wv=1.0, Wd=6.0, Vso=6.0, R=3.4, a=0.55)
DEUTERON = Well(V=95.0, Wv=2.0, Wd=12.0, Vso=9.0, R=3.4, a=0.6)
ANGLES = np.deg2rad([15.0, 50.0, 95.0, 150.0])
R = np.linspace(0.01, 21, 701)
TOLERANCE = 1e-3  # the models' default rtol


def setting(projectile, Elab):
    """The `meta`, the reduced mass and Ecm on 24Mg."""
    reaction = Reaction((24, 12), projectile, relativistic=False)
    m, M = reaction.masses
    return {"reaction": reaction, "Elab": Elab}, m * M / (m + M), Elab * M / (m + M)


def potential(well):
    return *FORMS, lambda workspace: well.arguments, [], well.R


def assert_agree(model, meta, amplitudes, quantities=None):
    answers = observables(amplitudes)
    for quantity in quantities or answers:
        expected = answers[quantity]
        rtol, atol = (TOLERANCE, 0) if quantity == "dXS/dA" else (0, TOLERANCE)
        assert np.abs(expected).max() > 20 * atol
        found = model(quantity).bind(ANGLES, meta)()
        np.testing.assert_allclose(found, expected, rtol=rtol, atol=atol, err_msg=quantity)


def test_elastic_scattering_of_deuterons():
    meta, mu, Ecm = setting((2, 1), 12.0)
    beam = Beam(DEUTERON, 1.0, mu, Ecm, 12, R, lmax=16)
    assert_agree(lambda quantity: ElasticXS(quantity, *potential(DEUTERON)), meta, beam.elastic(ANGLES))


def test_the_s_matrix_and_the_transmission_of_protons():
    meta, mu, Ecm = setting((1, 1), 20.0)
    beam = Beam(NUCLEON, 0.5, mu, Ecm, 12, R, lmax=8)
    model = ElasticXS("dXS/dA", *potential(NUCLEON), rtol=1e-6)
    waves = model.partial_waves(meta)
    count = len(beam.l)
    np.testing.assert_allclose([waves.l[:count], waves.j[:count]], [beam.l, beam.j])
    np.testing.assert_allclose(waves.S[:count], beam.S, rtol=0, atol=2e-6)
    np.testing.assert_allclose(waves.transmission[:count], 1 - np.abs(beam.S) ** 2, rtol=1e-4)
    plus, minus = model.bind(ANGLES, meta).s_matrix()
    np.testing.assert_allclose(np.where(beam.j > beam.l, plus[beam.l], minus[beam.l]), beam.S, rtol=0, atol=2e-6)


def test_strength_functions_and_the_scattering_radius():
    meta, mu, Ecm = setting((1, 0), 0.01)
    beam = Beam(NUCLEON, 0.5, mu, Ecm, 0, R, lmax=1)
    s, p_half, p_three_halves = (1 - np.abs(beam.S) ** 2) / (2 * np.pi * np.sqrt(1e6 * Ecm))
    x = 1.35 * 24 ** (1 / 3) * beam.k
    expected = [s, (p_half + 2 * p_three_halves) / 3 * (1 + x**2) / x**2, abs(1 - beam.S[0]) / (2 * beam.k)]
    found = [ElasticXS(quantity, *potential(NUCLEON)).bind([0.01], meta)()[0] for quantity in ("S0", "S1", "R_prime")]
    np.testing.assert_allclose(found, expected, rtol=TOLERANCE)


def test_one_step_excitation_by_protons():
    meta, mu, Ecm = setting((1, 1), 10.0)
    level, length = Level(1.37, 2, 1), 1.1
    before, after = (Beam(NUCLEON, 0.5, mu, energy, 12, R, lmax=10) for energy in (Ecm, Ecm - level.energy))
    radial = -length * (NUCLEON.central(R + 1e-5) - NUCLEON.central(R - 1e-5)) / 2e-5
    directions = sphere(23)
    angular = harmonics(2, *directions[:2]).conj().T[..., None, None] / np.sqrt(5) * np.eye(2)

    def model(quantity):
        return InelasticXS(quantity, *potential(NUCLEON), level=level, deformation=length, coulomb_moment=0)

    assert_agree(model, meta, one_step(before, after, radial, angular, ANGLES, directions))


@pytest.mark.parametrize(
    ("approximation", "quantities"), [("dwba", ["dXS/dA", "T20", "T21", "T22"]), ("adwa", ["dXS/dA", "iT11"])]
)
def test_transfer(approximation, quantities):
    meta, mu, Ecm = setting((2, 1), 6.0)
    binding, strength, D0 = 9.0, 0.6, -125.0
    bound = Well(V=1.0, Wv=0.0, Wd=0.0, Vso=6.0, R=3.6, a=0.65)

    def model(quantity):
        own = potential(DEUTERON)[:3] if approximation == "dwba" else None
        options = {"binding": binding, "spectroscopic_factor": strength, "well": (bound.R, bound.a, bound.Vso)}
        return TransferXS(quantity, *potential(NUCLEON), orbital=Orbital(0, 2, 2.5), deuteron=own, **options)

    m_d, target = meta["reaction"].masses
    m_p = 938.27209
    residual = target + m_d - m_p
    # In the adiabatic potential each nucleon has half of the deuteron's l and half of its spin.
    summed = NUCLEON._replace(V=2 * NUCLEON.V, Wv=2 * NUCLEON.Wv, Wd=2 * NUCLEON.Wd, Vso=NUCLEON.Vso / 2)
    before = Beam(DEUTERON if approximation == "dwba" else summed, 1.0, mu, Ecm, 12, R, lmax=13)
    mu_p = m_p * residual / (m_p + residual)
    after = Beam(NUCLEON, 0.5, mu_p, Ecm + binding - 2.224566, 12, R * target / residual, lmax=15)

    # The depth has a test of its own.
    step = 0.004
    r = step * np.arange(1, 7000)
    hop = HBARC**2 / (2 * (m_d - m_p) * target / residual * step**2)
    depth = model("sigma").bound_state(meta).depth
    diagonal = hop * (2 + 6 * (step / r) ** 2) + depth * bound.central(r).real + 2 * bound.spin_orbit(r)
    _, u = linalg.eigh_tridiagonal(diagonal, np.full(len(r) - 1, -hop), select="i", select_range=(0, 0))
    radial = D0 * np.sqrt(strength) * np.interp(R, r, u[:, 0] / (np.sqrt(step) * r))

    directions = sphere(31)
    orbitals = np.linalg.eigh(spin_orbit_matrix(2, 0.5))[1][:, -6:].reshape(5, 2, 6)  # j = 5/2 has the higher l·s
    neutron = np.einsum("md,msn->dns", harmonics(2, *directions[:2]), orbitals)
    triplet = np.zeros((2, 2, 3))
    triplet[0, 0, 0] = triplet[1, 1, 2] = 1
    triplet[0, 1, 1] = triplet[1, 0, 1] = np.sqrt(0.5)
    angular = np.einsum("dns,psM->dnpM", neutron.conj(), triplet)
    assert_agree(model, meta, one_step(before, after, radial, angular, ANGLES, directions), quantities)


def rotor_amplitudes(mu, Ecm, band, lengths, lmax):
    """For each level, as (angles, final states, initial spin). It is solved for the states |I M_I l m_l m_s⟩."""
    polar, azimuth, weights = sphere(23)
    cosines, cosine_weights = special.roots_legendre(24)
    bulge = sum(length * special.sph_harm_y(n, 0, np.arccos(cosines), 0).real for n, length in lengths.items())
    r = 0.07 * np.arange(1, 186)
    orders = np.arange(0, 2 * band[-1].spin + 1, 2)[:, None]
    projection = (orders + 0.5) * special.eval_legendre(orders, cosines) * cosine_weights
    forms = NUCLEON.central(r[:, None] - bulge) @ projection.T

    def of_harmonics(ls):
        """⟨l′ m′|Y_λμ|l m⟩ for each λ, with the values of l and m."""
        Y = np.concatenate([harmonics(l, polar, azimuth) for l in ls])
        elements = [(Y.conj() * weights * harmonics(n, polar, azimuth)[:, None]) @ Y.T for n in orders[:, 0]]
        return elements, np.array([(l, m) for l in ls for m in range(-l, l + 1)])

    of_axis, nuclear = of_harmonics([level.spin for level in band])
    of_position, orbital = of_harmonics(range(lmax + 1))
    spin_orbit = linalg.block_diag(*(spin_orbit_matrix(l, 0.5) for l in range(lmax + 1))).real
    amplitudes = np.zeros((len(ANGLES), len(nuclear), 2, 2), complex)
    for initial, parity in np.ndindex(2, 2):
        projections = nuclear[:, 1, None, None] + orbital[:, 1, None] + np.arange(2)
        is_coupled = (projections == initial) & (orbital[:, :1] % 2 == parity)
        n, o, s = np.nonzero(is_coupled)
        l, m = orbital[o].T
        k = np.sqrt(2 * mu * (Ecm - np.array([band[spin // 2].energy for spin in nuclear[n, 0]]))) / HBARC
        # P_λ of the angle between the position and the axis, by the addition theorem.
        couplings = [
            4 * np.pi / len(A) * np.einsum("mji,mij->ij", A[:, n][..., n].conj(), P[:, o][..., o]).real
            for A, P in zip(of_axis, of_position, strict=True)
        ]
        l_dot_sigma = spin_orbit[np.ix_(2 * o + s, 2 * o + s)] * (n[:, None] == n)
        U = np.tensordot(forms, couplings, 1) * (s[:, None] == s) + NUCLEON.spin_orbit(r)[:, None, None] * l_dot_sigma
        identity = np.eye(len(l))
        T = 2 * mu * U / HBARC**2 + (l * (l + 1) / r[:, None] ** 2 - k**2)[:, None] * identity
        weight = identity - r[0] ** 2 / 12 * T  # Numerov's, by ratios of successive points
        inverse_ratio = 0 * identity
        for step in 12 * np.linalg.inv(weight[:-1]) - 10 * identity:
            inverse_ratio = np.linalg.inv(step - inverse_ratio)
        inwards = np.linalg.solve(weight[-2], inverse_ratio @ weight[-1])
        inner, outer = (
            np.diag((-special.spherical_yn(l, k * x) + 1j * special.spherical_jn(l, k * x)) * x * np.sqrt(k))
            for x in r[-2:]
        )
        S = np.linalg.solve(inner - inwards @ outer, inner.conj() - inwards @ outer.conj())
        beam = ((n == 0) & (m == 0)) * np.sqrt(4 * np.pi * (2 * l + 1)) * 1j**l
        scattered = (-1j) ** l * ((S - identity) @ beam) / (2j * k.max())
        np.add.at(
            amplitudes[..., initial], (slice(None), n, s), scattered * special.sph_harm_y(l, m, ANGLES[:, None], 0)
        )
    return [amplitudes[:, nuclear[:, 0] == level.spin].reshape(len(ANGLES), -1, 2) for level in band]


def test_strong_coupling_of_neutrons_to_a_rotor():
    meta, mu, Ecm = setting((1, 0), 4.0)
    band, lengths = [Level(0, 0, 1), Level(1.37, 2, 1)], {2: 1.4, 4: -0.2}
    for level, amplitudes in enumerate(rotor_amplitudes(mu, Ecm, band, lengths, lmax=8)):

        def model(quantity, level=level):
            return CoupledXS(quantity, *potential(NUCLEON), levels=band, level=level, deformation=lengths)

        assert_agree(model, meta, amplitudes)


def test_compound_elastic_scattering_by_hauser_feshbach_and_moldauer():
    meta, mu, Ecm = setting((1, 0), 2.5)
    levels = [Level(0, 0, 1), Level(1.37, 2, 1), Level(1.9, 3, -1)]
    beams = [Beam(NUCLEON, 0.5, mu, Ecm - level.energy, 0, R, lmax=6) for level in levels]
    entrance = beams[0]
    expected = 0
    for l, J, T_in in zip(entrance.l, entrance.j, 1 - np.abs(entrance.S) ** 2, strict=True):
        exits = []
        for level, beam in zip(levels, beams, strict=True):
            adds_up = (abs(beam.j - J) < level.spin + 0.1) & (beam.j + J > level.spin - 0.1)
            has_parity = level.parity * (-1) ** beam.l == (-1) ** l
            exits.append(1 - np.abs(beam.S[adds_up & has_parity]) ** 2)
        T = np.concatenate(exits).clip(min=0)
        freedom = np.minimum(1.78 + (T**1.212 - 0.78) * np.exp(-0.228 * T.sum()), 2)
        powers = freedom / 2 + 2 * (np.arange(len(T)) == 0)  # the entrance comes first, and counts twice more
        rates = 2 * T / (freedom * T.sum())
        integral, _ = integrate.quad(lambda t, a=rates, b=powers: np.prod((1 + a * t) ** -b), 0, np.inf)
        sigma = np.pi / entrance.k**2 * (J + 0.5) * T_in**2 / T.sum() * (1 + 2 / freedom[0]) * integral
        # The nucleus has the projection ±½ on the beam.
        along = (J + 0.5) * special.eval_legendre(l, np.cos(ANGLES))
        shape = (along**2 + special.lpmv(1, l, np.cos(ANGLES)) ** 2) / (4 * np.pi * (J + 0.5))
        expected = expected + sigma * shape / 100
    with_it, without = (
        ElasticXS("dXS/dA", *potential(NUCLEON), compound=c).bind(ANGLES, meta)() for c in (levels, False)
    )
    np.testing.assert_allclose(with_it - without, expected, rtol=TOLERANCE)


def test_a_dispersive_potential_obeys_the_dispersion_relation_at_each_radius():
    x, V0, decay = 17.0, 46.0, 0.007
    r = np.array([2.0, 7.0, 8.5])
    volume, surface = special.expit((7.3 - r) / 0.68), 1 / np.cosh((7.4 - r) / (2 * 0.55)) ** 2

    def absorption(x, i):
        return 12 * x**2 / (x**2 + 62**2) * volume[i] + 15 * x**2 / (x**2 + 12**2) * np.exp(-0.02 * x) * surface[i]

    def shift(i):
        """W is even, so the two signs of x′ combine to 2x/(x′² − x²)."""
        near = integrate.quad(lambda y: absorption(y, i) * 2 * x / (y + x), 0, 100, weight="cauchy", wvar=x)
        far = integrate.quad(lambda y: absorption(y, i) * 2 * x / (y**2 - x**2), 100, np.inf)
        return (near[0] + far[0]) / np.pi

    expected = [-V0 * np.exp(-decay * x) * volume[i] - shift(i) - 1j * absorption(x, i) for i in range(len(r))]
    found = dispersive.central(torch.tensor(r), x, V0, decay, 7.3, 0.68, 12.0, 62.0, 15.0, 12.0, 0.02, 7.4, 0.55)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_the_fermi_energy_of_lead_lies_between_its_separation_energies():
    assert dispersive.fermi_energy(Reaction((208, 82), (1, 0))) == pytest.approx(-(7.368 + 3.937) / 2, abs=0.005)
