from functools import partial

import numpy as np
import pytest
import torch

import torchcal as tc
from torchcal.cryoem.imaging.fourier import Lattice, Spectra, dot
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.states import local
from torchcal.cryoem.states.components import _enlarged

TARGETS = [-1, -0.5, 0, 0.5, 1]

given = partial(tc.cryoem.preimage, independent=True)


def motion(simulation, first, last, ends=(-1, 1)):
    """The share of the true difference between the ends that two maps show."""
    true = simulation.volume(ends[1]) - simulation.volume(ends[0])
    return ((last.volume - first.volume) * true).sum() / (true**2).sum()


@pytest.fixture(scope="module")
def fits(arm):
    return [given(arm.path, arm.latent, targets=TARGETS, mode=mode) for mode in ("linear", "constant")]


def test_the_endpoints_keep_their_motion_at_no_cost_inside(arm, fits):
    linear, constant = (motion(arm, fit.maps[0], fit.maps[-1]) for fit in fits)
    assert 0.9 < linear < 1.1 and linear > constant + 0.1
    truth = np.array([arm.volume(target) for target in TARGETS[1:-1]])
    linear, constant = (np.linalg.norm([m.volume for m in fit.maps[1:-1]] - truth) for fit in fits)
    assert linear < 1.05 * constant
    assert fits[0].verdict.accepted and not fits[0].confounds


def test_windows_widen_with_frequency(fits):
    widths = fits[0].bandwidths
    assert (np.diff(widths) >= 0).all() and (widths[:, 3] < widths[:, -1]).all()


def test_each_shell_is_that_of_a_run_with_its_window_throughout(small):
    stream, lattice = Stream(tc.cryoem.read_particles(small.path)), Lattice(16, 1)
    fit = local.LocalFit(
        torch.tensor(small.latent)[:, None], torch.tensor([[0.8]], dtype=torch.float64), torch.ones(400)
    )
    plan = local.plan(stream, lattice, 1, 1, True)

    def intercept(rungs):
        _, solution = fit.solutions(plan, torch.tensor([rungs]))
        return solution.values[2][1]

    narrow, wide, mixed = intercept([0] * 9), intercept([2] * 9), intercept([0] * 4 + [2] * 5)
    assert not torch.allclose(narrow, wide)
    torch.testing.assert_close(mixed, torch.where(lattice.shell < 4, narrow, wide))


def test_the_map_is_filtered_by_the_fsc_of_its_raw_halves(fits):
    state, spectra = fits[0].maps[2], Spectra(32)
    whole, first, second = (spectra.of(torch.tensor(v)) for v in (state.volume, state.half1, state.half2))
    np.testing.assert_allclose(spectra.fsc(first, second), state.fsc, atol=1e-4)
    gain = (spectra.sums(whole.abs() ** 2) / spectra.sums((first + second).abs() ** 2 / 4)).sqrt()
    fsc = state.fsc.clip(0)
    # The whole set's map is not quite the mean of its halves, which weigh each voxel differently.
    np.testing.assert_allclose(gain[1:], (2 * fsc / (1 + fsc))[1:], rtol=0.2, atol=1e-4)


def test_two_motions_among_eight_columns(tmp_path):
    simulation = tc.cryoem.simulate(tmp_path, count=2000, box=24, motions=2, seed=0)
    table, targets = np.random.default_rng(1).normal(size=(2000, 8)), np.zeros((4, 8))
    corners = 0.9 * np.array([[-1, -1], [1, -1], [-1, 1], [1, 1]])
    table[:, [5, 2]], targets[:, [5, 2]] = simulation.latent, corners
    np.savetxt(tmp_path / "z.csv", table, delimiter=",")
    result = given(simulation.path, tmp_path / "z.csv", targets=targets)
    assert result.axes.shape == (8, 2) and result.verdict.accepted
    for pair in [0, 1], [2, 3], [0, 2], [1, 3]:
        assert motion(simulation, *(result.maps[i] for i in pair), corners[pair]) > 0.75


def test_a_noisy_latent_with_its_sd(arm):
    noisy = arm.latent + 0.45 * np.random.default_rng(1).normal(size=(2000, 1))
    fits = (given(arm.path, noisy, targets=[-0.5, 0.5], latent_sd=sd, box=16) for sd in (None, 0.45))
    arm16 = tc.cryoem.Simulation(arm.path, arm.latent, 16, arm.swing)
    flat, restored = (motion(arm16, *fit.maps, (-0.5, 0.5)) for fit in fits)
    # A straight response would be restored by 1 / reliability = 1 + 0.45² · 3 = 1.6. This is halfway from nothing.
    assert restored > 1.3 * flat


def test_a_mask_keeps_the_latent_from_the_images_and_raises_each_fsc(small):
    mask = np.minimum(1, 20 * np.max([small.volume(z) for z in TARGETS], 0)).clip(0)
    found = tc.cryoem.preimage(small.path, mask=mask, states=2, pad=1)
    assert abs(np.corrcoef(found.latent[:, 0], small.latent[:, 0])[0, 1]) >= 0.9
    plain, masked = (given(small.path, small.latent, mask=m, states=2).maps for m in (None, mask))
    for a, b in zip(plain, masked, strict=True):
        assert b.fsc[3:].mean() > a.fsc[3:].mean() and (a.half1 == b.half1).all()


def test_states_have_the_symmetry_and_still_move(small):
    first, last = given(small.path, small.latent, targets=[-1, 1], sym="C2").maps
    change, true = (last.volume - first.volume)[:, 1:, 1:], (small.volume(1) - small.volume(-1))[:, 1:, 1:]
    true = (true + true[:, ::-1, ::-1]) / 2
    assert np.linalg.norm(change - change[:, ::-1, ::-1]) < 0.1 * np.linalg.norm(change)
    assert 0.5 < (change * true).sum() / (true**2).sum() < 1.5  # nearer to once than to not at all, or to twice


@pytest.mark.parametrize("name", ["pose", "defocus"])
def test_a_latent_that_follows_something_else_is_named_and_rejected(tmp_path, name):
    particles = tc.cryoem.read_particles(tc.cryoem.simulate(tmp_path, count=600, box=16, swing=0, seed=0).path)
    latent = particles.rotation[:, 2, 2] ** 2 if name == "pose" else particles.column("rlnDefocusU")
    with (
        pytest.warns(tc.TorchcalWarning, match="Rejected"),
        pytest.warns(tc.TorchcalWarning, match=f"follows the {name}"),
    ):
        assert list(given(particles, latent, states=3).confounds) == [name]


def test_units_and_origin_of_the_latent_do_not_matter_and_classes_will_do(small):
    a, b = (given(small.path, z, states=2).maps[0] for z in (small.latent, 5 + 1e-4 * small.latent))
    np.testing.assert_allclose(a.volume, b.volume, atol=1e-4)
    classes = given(small.path, small.latent > 0, states=2)
    assert (classes.labels == (small.latent[:, 0] > 0)).all()
    apart = [tc.cryoem.reconstruct(classes.particles[classes.labels == i]) for i in (0, 1)]
    assert motion(small, *classes.maps) > 0.75 * motion(small, *apart)


def test_named_targets_follow_the_columns_of_the_latent(small, tmp_path):
    table = np.c_[small.latent, np.random.default_rng(0).normal(size=len(small.latent))]
    np.savetxt(tmp_path / "z.csv", table, delimiter=",", header="arm,other", comments="")
    (tmp_path / "targets.csv").write_text("other,arm\n0.1,-0.8\n0.2,0.8\n")
    states = given(small.path, tmp_path / "z.csv", targets=tmp_path / "targets.csv")
    assert states.targets.tolist() == [[-0.8, 0.1], [0.8, 0.2]]


def test_junk_stays_out_of_the_consensus_and_the_states(tmp_path):
    truth = tc.cryoem.simulate(tmp_path, 600, 16, snr=1.0, imperfections=tc.cryoem.Imperfections(junk=0.25), seed=0)
    particles, is_good = tc.cryoem.read_particles(truth.path), truth.junk == 0
    found, clean = (given(particles[rows], truth.latent[rows], targets=[0.5]) for rows in (slice(None), is_good))
    with_junk, without = (tc.cryoem.reconstruct(some).half1 for some in (particles, particles[is_good]))
    harm = np.linalg.norm(with_junk - without)
    assert np.linalg.norm(found.consensus.half1 - without) < 0.2 * harm
    assert np.linalg.norm(found.maps[0].volume - clean.maps[0].volume) < 0.4 * harm


def test_the_component_and_the_variance_are_those_of_the_true_maps(arm, fits):
    components = fits[0].components
    z = np.linspace(-1, 1, 21)
    volumes = np.array([arm.volume(value) for value in z])
    slope = np.tensordot(z / z.std(), volumes, 1) / len(z)
    assert len(components) == 1 and np.corrcoef(components.volumes[0].ravel(), slope.ravel())[0, 1] > 0.8
    assert np.corrcoef(components.variance.ravel(), volumes.var(0).ravel())[0, 1] > 0.9
    # The filter shrinks each shell by 2 FSC / (1 + FSC), which is above 0.7 where the FSC is above 0.55.
    assert 0.5 < components.spectrum[0] / (slope**2).mean() < 1.1


@pytest.mark.parametrize(("small_box", "box"), [(16, 24), (15, 24), (16, 25)])
def test_a_component_keeps_its_place_and_grey_values_in_a_larger_box(small_box, box):
    def blob(n):
        places = (np.moveaxis(np.indices((n,) * 3), 0, -1) - n // 2) / n
        return torch.tensor(np.exp(-((places - [0.05, -0.02, 0.08]) ** 2).sum(-1) / (2 * 0.09**2))).float()

    torch.testing.assert_close(_enlarged(blob(small_box), box), blob(box), atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore::torchcal.TorchcalWarning")
def test_noise_that_a_given_latent_sorts_is_no_resolution_and_no_component(tmp_path):
    """The images are noise, and the latent is each one's overlap with a random map's shells 3 to 5."""
    particles = tc.cryoem.read_particles(tc.cryoem.simulate(tmp_path, count=3000, box=12, snr=1e-4, seed=0).path)
    grid = Lattice(12, 2).to_grid(torch.tensor(np.random.default_rng(0).normal(size=(12, 12, 12))).float())
    latent = np.zeros(3000)
    for _, batch in Stream(particles):
        latent[batch.rows] = dot(batch.values, batch.project(grid, 2))[:, (batch.rings - 4).abs() <= 1].sum(1)
    trusted, doubted = (
        tc.cryoem.preimage(particles, latent, independent=flag, targets=[2 * latent.std()]) for flag in (True, False)
    )
    # Shells 3 to 5 have about 300 independent voxels, so a chance FSC has an sd of 0.06 over them.
    assert trusted.maps[0].fsc[3:6].mean() > 0.4 and trusted.components.fsc[0, 3:6].mean() > 0.4
    assert doubted.maps[0].fsc[3:6].mean() < 0.2 and doubted.components.fsc[0, 3:6].mean() < 0.2
    assert doubted.maps[0].resolution >= doubted.consensus.resolution and not doubted.verdict.accepted


def test_a_true_latent_that_is_not_declared_keeps_its_motion(small):
    declared, undeclared = (
        tc.cryoem.preimage(small.path, small.latent, independent=flag, targets=[-1, 1]) for flag in (True, False)
    )
    assert undeclared.verdict.accepted and motion(small, *undeclared.maps) > 0.9 * motion(small, *declared.maps)
    assert (undeclared.maps[0].fsc <= declared.maps[0].fsc + 1e-6).all()


def test_a_time_label_beside_a_constant_column_gives_a_state_for_each_time(small):
    times = 30 * np.round(small.latent[:, 0])
    states = given(small.path, np.c_[times, np.ones(400)], pad=1)
    np.testing.assert_allclose(states.targets, [[-30, 1], [0, 1], [30, 1]], atol=1e-6)
    assert (states.labels == times / 30 + 1).all()
