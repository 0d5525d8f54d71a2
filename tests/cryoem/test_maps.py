import dataclasses
import re
import shutil
import subprocess

import mrcfile
import numpy as np
import pandas as pd
import pytest
import torch

import torchcal as tc
from torchcal.cryoem.imaging import budget
from torchcal.cryoem.imaging.fourier import Lattice, Spectra
from torchcal.cryoem.imaging.optics import Optics, Transfer
from torchcal.cryoem.imaging.symmetry import point_group

# The error of RELION 3.1.3 (relion_reconstruct --ctf --skip_gridding) on the clean images, within the same sphere.
GRIDDING = 0.0386


def error(a, b):
    inside = np.linalg.norm(np.indices(a.shape) - len(a) // 2, axis=0) <= len(a) * 20 / 48
    return np.linalg.norm((a - b)[inside]) / np.linalg.norm(b[inside])


def with_images(simulation, folder, change, dtype=np.float32):
    mrcfile.write(folder / "particles.mrcs", change(mrcfile.read(simulation.path.with_suffix(".mrcs"))).astype(dtype))
    return tc.cryoem.read_particles(simulation.path, datadir=folder)


@pytest.mark.parametrize("box", [None, 24, 27])
def test_the_map_keeps_its_grey_scale_and_centre_in_any_box(clean, box):
    result = tc.cryoem.reconstruct(clean.path, box=box)
    assert error(result.volume, dataclasses.replace(clean, box=box or 32).volume(0)) < GRIDDING
    assert result.pixel_size == pytest.approx(128 / (box or 32))


def test_odd_boxes_and_groups_of_different_geometry(clean, tmp_path):
    other = tc.cryoem.simulate(tmp_path, count=200, box=41, snr=1e9, swing=0, seed=1)
    assert error(tc.cryoem.reconstruct(other.path).volume, other.volume(0)) < GRIDDING
    # The same line integrals on a wider field of finer pixels.
    (tmp_path / "wide").mkdir()
    with_images(other, tmp_path / "wide", lambda x: np.pad(x * 32 / 41, [(0, 0), (3, 3), (3, 3)]))
    first, second = (tc.cryoem.read_particles(s.path) for s in (clean, other))
    second.table["rlnImageName"] = [f"{i + 1}@{tmp_path}/wide/particles.mrcs" for i in range(200)]
    table = pd.concat([first.table, second.table.assign(rlnOpticsGroup=2)])
    optics = pd.concat([first.optics, second.optics.assign(rlnOpticsGroup=2, rlnImageSize=47)])
    both = tc.cryoem.reconstruct(tc.cryoem.Particles(clean.path, table, optics))
    assert error(both.volume, clean.volume(0)) < GRIDDING


def test_float16_and_inverted_contrast(clean, tmp_path):
    dark = with_images(clean, tmp_path, np.negative, np.float16)
    with pytest.warns(tc.TorchcalWarning, match="--invert"):
        tc.cryoem.reconstruct(dark)
    result = tc.cryoem.reconstruct(tc.cryoem.read_particles(clean.path, tmp_path, invert=True))
    assert error(result.volume, tc.cryoem.reconstruct(clean.path).volume) < 2**-10


@pytest.mark.parametrize(
    ("label", "factor"), [("rlnCtfDataAreCtfPremultiplied", torch.clone), ("rlnCtfDataArePhaseFlipped", torch.sign)]
)
def test_images_that_were_already_corrected(clean, tmp_path, label, factor):
    k = np.stack(np.meshgrid(np.fft.rfftfreq(32, 4), np.fft.fftfreq(32, 4)), -1).reshape(-1, 2)
    ctf = Transfer(Optics(tc.cryoem.read_particles(clean.path)), 0, k).ctf(np.arange(300)).view(300, 32, 17)
    particles = with_images(clean, tmp_path, lambda x: np.fft.irfft2(np.fft.rfft2(x) * factor(ctf).numpy()))
    particles.optics[label] = 1
    assert error(tc.cryoem.reconstruct(particles).volume, clean.volume(0)) < GRIDDING


def test_a_beam_tilt_is_a_cubic_phase(clean):
    particles = tc.cryoem.read_particles(clean.path)
    particles.optics[["rlnBeamTiltX", "rlnBeamTiltY"]] = 1.5, -0.7
    k = np.random.default_rng(0).uniform(-0.3, 0.3, (20, 2))
    expected = -2 * np.pi * 2.7e7 * 0.0196876**2 * (k**2).sum(1) * (k @ [1.5e-3, -0.7e-3])
    np.testing.assert_allclose(Transfer(Optics(particles), 0, k).odd, expected, rtol=1e-4)


def test_symmetry(clean):
    assert [len(point_group(name)) for name in ("c1", "C7", "D4", "T", "O", "I", "I1")] == [1, 7, 8, 12, 24, 60, 60]
    truth = clean.volume(0)[1:, 1:, 1:]
    expected = (truth + truth[:, ::-1, ::-1] + truth[::-1, ::-1] + truth[::-1, :, ::-1]) / 4
    # Each voxel averages the four copies with the weights of its own few particles.
    assert error(tc.cryoem.reconstruct(clean.path, sym="D2").volume[1:, 1:, 1:], expected) < 0.5 * error(
        truth, expected
    )


@pytest.mark.skipif(not shutil.which("relion_refine"), reason="needs RELION")
@pytest.mark.parametrize("name", ["C5", "D2", "D7", "T", "O", "I", "I1", "I2"])
def test_point_groups_are_on_relions_axes(name, tmp_path):
    command = "relion_refine", "--sym", name, "--print_symmetry_ops"
    text = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    theirs = np.array([block.split()[:9] for block in re.split(r"R\(\d+\)=", text)[1:]], float)
    ours = point_group(name).reshape(-1, 1, 9)
    assert len(ours) == len(theirs) and np.abs(ours - theirs).max(2).min(0).max() < 1e-3


def test_the_fsc_and_the_resolution_are_those_of_the_half_maps(arm):
    result = tc.cryoem.reconstruct(arm.path, box=27, pad=1)
    first, second = (np.fft.fftn(half.astype(float)).ravel() for half in (result.half1, result.half2))
    shell = np.linalg.norm(np.fft.ifftshift(np.indices((27,) * 3) - 13, (1, 2, 3)), axis=0).round().ravel()
    pairs = [(first[shell == s], second[shell == s]) for s in range(14)]
    fsc = np.array([np.vdot(a, b).real / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs])
    np.testing.assert_allclose(result.fsc, fsc, atol=1e-4)
    assert result.resolution == pytest.approx(128 / (np.flatnonzero(fsc < 0.143)[0] - 1))


def test_the_corrected_fsc_loses_the_masks_correlation():
    spectra, rng = Spectra(48), np.random.default_rng(0)
    signal, *noise = spectra.of(torch.tensor(rng.normal(size=(3, 48, 48, 48)), dtype=torch.float32))
    a, b = (100 * signal * (spectra.shell < 5) + part for part in noise)
    mask = torch.tensor(np.linalg.norm(np.indices((48,) * 3) - 24, axis=0) < 14).float()
    naive = spectra.fsc(*(spectra.of(mask * spectra.volume(half)) for half in (a, b)))[15:].mean()
    # A shell of n voxels has n · (the mask's share of the box) independent values, in each of two curves.
    sd = (2 / (spectra.counts[15:].sum() * mask.mean())).sqrt() / (1 - naive)
    assert naive > 8 * sd and abs(spectra.masked_fsc(a, b, mask)[15:].mean()) < 4 * sd


def test_a_mask_raises_the_fsc_and_is_checked(small, tmp_path):
    mask = np.minimum(1, 20 * dataclasses.replace(small, box=32).volume(0))
    mrcfile.write(tmp_path / "mask.mrc", mask, voxel_size=4)
    plain, masked = (tc.cryoem.reconstruct(small.path, mask=m) for m in (None, tmp_path / "mask.mrc"))
    assert (masked.fsc[3:] > plain.fsc[3:]).all() and (masked.volume == plain.volume).all()
    mrcfile.write(tmp_path / "other.mrc", mask, voxel_size=3)
    for bad, message in (tmp_path / "other.mrc", "spans 96.0 Å"), (5 * mask, "0 to 1"), (mask[1:], "cube"):
        with pytest.raises(tc.InputError, match=message):
            tc.cryoem.reconstruct(small.path, mask=bad)


def test_chunks_and_slabs_change_nothing(small, monkeypatch):
    def volumes():
        states = tc.cryoem.preimage(small.path, small.latent, independent=True, states=3)
        return np.array([*(m.volume for m in states.maps), *states.trajectory.volumes, *states.components.volumes])

    whole = volumes()
    for plan in (lambda size: (2, size)), (lambda size: (1, 7)):
        monkeypatch.setattr(budget, "cut", lambda memory, size, *_, plan=plan: plan(size))
        np.testing.assert_allclose(volumes(), whole, atol=1e-5)


def test_the_budget_cuts_a_job_or_refuses_it(clean):
    state = 2 * 8 * 12 * 256 * 256 * 129  # the moments of both half-sets, in two coordinates
    solutions = 3 * 20 * 256 * 256 * 129

    def cut(states, device):
        chunk, depth = budget.cut(states * state, 256, 8, 3, 1, 0, torch.device(device))
        assert chunk * (solutions + state * depth / 256) <= states * state
        return chunk, depth

    assert cut(20, "cpu") == cut(20, "cuda") == (8, 256)
    assert cut(6, "cpu")[0] == 8 and cut(6, "cuda") == (4, 256)
    assert cut(1, "cpu")[1] < 256
    with pytest.raises(tc.InputError, match="needs at least"):
        tc.cryoem.reconstruct(clean.path, memory="5MB")


@pytest.mark.parametrize(("box", "pad"), [(8, 1), (8, 2), (9, 1), (9, 2), (9, 3), (10, 1), (10, 3)])
def test_a_grid_becomes_the_centred_map_in_any_box(box, pad):
    lattice = Lattice(box, pad)
    volume = np.random.default_rng(0).normal(size=(2, *[lattice.size] * 3))
    grid = np.fft.fftshift(np.fft.rfftn(volume, axes=(1, 2, 3)), (1, 2))
    expected = np.roll(volume, box // 2, (1, 2, 3))[:, :box, :box, :box] * lattice._gridding.numpy()
    np.testing.assert_allclose(lattice.to_map(torch.from_numpy(grid)), expected, atol=1e-12)
