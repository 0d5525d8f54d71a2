import importlib.util
import os
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import torch

import torchcal as tc
from calibration.cryoem import multiple_correlation, oracle
from torchcal.cryoem import Imperfections
from torchcal.cryoem.imaging.fourier import Lattice
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.latent.axes import informative_axes
from torchcal.cryoem.latent.coarse import prepare
from torchcal.cryoem.latent.gaussian import Posterior, Scoring, inner_products
from torchcal.cryoem.latent.lowrank import fit_latent
from torchcal.cryoem.latent.slices import Whitened

COUNT = 1500


def stream_of(simulation, **options):
    return Stream(tc.cryoem.read_particles(simulation.path), **options)


@pytest.fixture(scope="module")
def moving(tmp_path_factory):
    flaws = Imperfections.ordinary(junk=0.1)
    truth = tc.cryoem.simulate(tmp_path_factory.mktemp("moving"), COUNT, 20, 0.3, 60, seed=0, imperfections=flaws)
    coarse = prepare(stream_of(truth), None, None, fitted=True)
    return truth, coarse, fit_latent(coarse, 2, 0)


def test_the_first_coordinate_is_near_the_oracles(moving):
    truth, _, found = moving
    good = ~truth.junk
    best = oracle(truth.path, truth.latent, [truth.volume(z) for z in truth.latent[:100]])
    ours, theirs = (multiple_correlation(z[good, 0], truth.latent[good, 0]) for z in (found.by_band[:, -1], best))
    assert ours > 0.9 * theirs and found.converged
    assert found.evidence[0] > 10


def test_the_posterior_variance_is_what_the_latent_leaves_unexplained(moving):
    truth, _, found = moving
    good = ~truth.junk
    seen = truth.contrast * truth.latent[:, 0]  # a faint image shows a small change
    unexplained = 1 - multiple_correlation(found.by_band[good, -1, 0], seen[good]) ** 2
    assert float(found.covariance[good, 0, 0].mean() / found.prior[0, 0]) == pytest.approx(unexplained, abs=0.05)


def test_the_nuisances_are_measured(moving):
    truth, _, found = moving
    nuisances = found.nuisances
    assert nuisances.angle_sd == pytest.approx(2, rel=0.25) and nuisances.shift_sd == pytest.approx(1, rel=0.25)
    assert np.mean((nuisances.junk.numpy() > 0.5) == truth.junk) > 0.98
    assert np.corrcoef(nuisances.contrast[~truth.junk], truth.contrast[~truth.junk])[0, 1] > 0.8


def test_the_mask_holds_the_whole_motion_and_little_else(moving):
    truth, coarse, _ = moving
    change = (truth.volume(1) - truth.volume(-1)) ** 2
    assert (coarse.mask.numpy() * change).sum() > 0.95 * change.sum() and coarse.mask.mean() < 0.3


def test_the_shells_end_with_the_signal_or_where_they_are_told_to(arm):
    stream = stream_of(arm)
    # The Gaussians' power falls to a thousandth by shell 10.5 of 16.
    assert 6 <= prepare(stream, None, None, fitted=False).last_shell <= 11
    assert prepare(stream, None, 128 / 13, fitted=False).last_shell == 13
    for resolution in (0, 100, np.nan):
        with pytest.raises(tc.InputError, match="resolution"):
            prepare(stream, None, resolution, fitted=False)


def test_shells_of_noise_drown_no_motion_and_bring_no_column_of_noise(tmp_path):
    truth = tc.cryoem.simulate(tmp_path, 500, 32, snr=0.2, motions=2, seed=0)
    latent = np.c_[truth.latent, np.random.default_rng(0).normal(size=500)]
    to_nyquist = prepare(stream_of(truth), None, 8.0, fitted=False)
    axes = informative_axes(to_nyquist, torch.tensor(latent - latent.mean(0))[:, None], None).numpy()
    assert axes.shape == (3, 2)
    assert min(multiple_correlation(latent @ axes, true) for true in truth.latent.T) > 0.9


def test_a_cropped_stream_is_one_that_was_read_in_that_box(clean):
    stream = stream_of(clean)
    for (_, cropped), (_, read) in zip(stream.saved(32).cropped(16), stream.saved(16), strict=True):
        inside = read.rings < 8
        torch.testing.assert_close(cropped.values[:, inside], read.values[:, inside])
        torch.testing.assert_close(cropped.weights[:, inside], read.weights[:, inside])


@pytest.mark.parametrize("box", [15, 16])
def test_nearest_slices_are_near_the_interpolated_ones_and_have_their_adjoint(small, box):
    stream = stream_of(small, box=box).saved(box)
    whitened = Whitened(stream, 6, torch.full([9], 2.0), torch.ones(400))
    volume = torch.tensor(tc.cryoem.Simulation(small.path, small.latent, box, 40).volume(0))
    _, batch = next(iter(stream))
    exact = batch._replace(values=batch.weights * batch.project(Lattice(box, 2).to_grid(volume), 2))
    images = whitened.images(exact)
    nearest, interpolated = images.design(whitened.grid.transform(volume[None])).unbind(1)
    # The phase is off by 2π · radius · (1/3 of a voxel) / √12, which is 0.1 at this molecule's radius.
    assert (nearest - interpolated).norm() < 0.15 * interpolated.norm()

    sums = whitened.grid.zeros(1)
    images.back_project(whitened.grid, sums, interpolated[:, None], stream.symmetry)
    torch.testing.assert_close(
        (whitened.grid.adjoint(sums) * volume).sum(), (nearest * interpolated).sum(), rtol=1e-4, atol=0
    )


def test_scoring_finds_the_prior_in_a_few_steps_though_the_noise_is_as_large():
    generator = torch.Generator().manual_seed(0)
    count = 5000
    true = torch.tensor([[0.1, 0.06], [0.06, 0.2]], dtype=torch.float64)
    columns, noise = torch.randn(count, 3, 10, generator=generator, dtype=torch.float64).split([2, 1], 1)
    coefficients = torch.randn(count, 1, 2, generator=generator, dtype=torch.float64) @ torch.linalg.cholesky(true).T
    products = inner_products(torch.cat([columns, coefficients @ columns + noise], 1))
    prior = 5 * torch.eye(2, dtype=torch.float64)
    for _ in range(3):
        scoring = Scoring(prior)
        scoring.add(products, Posterior.of(products, prior), torch.ones(count, dtype=torch.float64))
        prior = scoring.stepped()
    # Each coefficient is measured with a variance of about 0.13, beside its own.
    torch.testing.assert_close(prior, true, rtol=0, atol=4 * (0.2 + 0.13) * np.sqrt(2 / count))


@pytest.mark.slow
def test_a_motion_that_is_mostly_a_turn_of_the_whole_is_found(tmp_path):
    truth = tc.cryoem.simulate(tmp_path, 2000, 24, motions=2, seed=0, imperfections=Imperfections.ordinary())
    latent = fit_latent(prepare(stream_of(truth), None, None, fitted=True), 4, 0).by_band[:, -1]
    # If the arm and the foot are found only where they move against each other, each has at most √½.
    assert min(multiple_correlation(latent, true) for true in truth.latent.T) > 0.8


@pytest.mark.slow
@pytest.mark.skipif("TORCHCAL_REFERENCE" not in os.environ, reason="needs the reference data")
@pytest.mark.parametrize(
    "snr",
    # The latent is good where the half-set tests still have too little power to accept the states.
    [pytest.param(0.01, marks=pytest.mark.filterwarnings("ignore:Rejected")), 0.1],
)
@pytest.mark.parametrize("motion", ["hinge", "two", "subunit"])
def test_a_proteins_latent_is_near_the_oracles(tmp_path, motion, snr):
    spec = importlib.util.spec_from_file_location(
        "adk", Path(os.environ["TORCHCAL_REFERENCE"], "cryoem/adk/simulate.py")
    )
    spec.loader.exec_module(adk := importlib.util.module_from_spec(spec))
    truth = adk.simulate(tmp_path, snr=snr, motion=motion, seed=7, **adk.ORDINARY)
    states = tc.cryoem.preimage(truth.path, pad=1)
    best = oracle(truth.path, truth.latent, [truth.model.volume(state) / truth.sigma for state in truth.states[:200]])
    ratios = [multiple_correlation(states.latent, true) / multiple_correlation(best, true) for true in truth.latent.T]
    assert min(ratios) > 0.8 and states.converged


def with_pixels(folder, change):
    truth = tc.cryoem.simulate(folder, 200, 12, 1.0, 80, seed=0)
    with mrcfile.mmap(folder / "particles.mrcs", "r+") as stack:
        stack.data[:] = change(stack.data)
    return truth


def test_grey_scale_offset_and_a_glaring_image_leave_the_latent_alone(tmp_path):
    gain = np.r_[20, np.ones(199)][:, None, None]
    truth = with_pixels(tmp_path, lambda images: 1e4 * gain * images + 1e5)
    latent = fit_latent(prepare(stream_of(truth), None, None, fitted=True), 1, 0).by_band[:, -1]
    assert multiple_correlation(latent[1:], truth.latent[1:, 0]) > 0.8


def test_noise_alone_gives_no_size_of_the_pose_errors_and_blank_images_are_refused(tmp_path):
    noise = with_pixels(tmp_path / "noise", lambda images: np.random.default_rng(0).normal(size=images.shape))
    assert not prepare(stream_of(noise), None, None, fitted=False).nuisances.angle_sd < 5
    with pytest.raises(tc.InputError, match="blank"):
        prepare(stream_of(with_pixels(tmp_path / "blank", np.zeros_like)), None, None, fitted=False)
