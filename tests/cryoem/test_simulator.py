import mrcfile
import numpy as np
import pytest

import torchcal as tc
from torchcal.cryoem import Imperfections

COUNT = 400
SPREAD = 4 / np.sqrt(2 * COUNT)  # four standard errors of a measured sd, relative to it


@pytest.fixture
def images(tmp_path_factory):
    def simulated(snr=1e12, **flaws):
        folder = tmp_path_factory.mktemp("images")
        truth = tc.cryoem.simulate(folder, COUNT, 16, snr, seed=0, imperfections=Imperfections(**flaws))
        return mrcfile.read(folder / "particles.mrcs").astype(float), truth

    return simulated


def test_contrast_and_junk_are_as_recorded(images):
    plain, _ = images()
    found, truth = images(contrast_sd=0.2, junk=0.3)
    good = ~truth.junk
    np.testing.assert_allclose(found[good], (truth.contrast[:, None, None] * plain)[good], atol=1e-4 * plain.max())
    assert np.log(truth.contrast).std() == pytest.approx(0.2, rel=SPREAD)
    is_empty = found.std((1, 2)) < 1e-3 * plain.std()
    assert truth.junk[is_empty].all()
    np.testing.assert_allclose([truth.junk.mean(), is_empty.mean()], [0.3, 0.15], atol=4 * np.sqrt(0.25 / COUNT))


def test_shifts_and_b_factors_have_their_units(images):
    frequency = 2 / 128  # in 1/Å
    plain, changed = (np.fft.rfft2(images(**flaws)[0])[:, 0, 2] for flaws in ({}, {"shift_sd": 1.5, "bfactor_sd": 80}))
    change = np.log(changed / plain)
    assert change.imag.std() == pytest.approx(2 * np.pi * frequency * 1.5, rel=SPREAD)
    assert change.real.std() == pytest.approx(80 * frequency**2 / 4, rel=SPREAD)


@pytest.mark.parametrize(("name", "size"), [("angle_sd", 0.2), ("defocus_sd", 50)])
def test_small_errors_change_the_images_in_proportion_and_not_the_file(images, name, size):
    (plain, truth), (once, _), (twice, wrong) = (images(**{name: times * size}) for times in range(3))
    assert np.linalg.norm(twice - plain) / np.linalg.norm(once - plain) == pytest.approx(2, rel=0.02)
    assert tc.cryoem.read_particles(wrong.path).table.equals(tc.cryoem.read_particles(truth.path).table)


def test_coloured_noise_keeps_its_variance_and_rises_at_low_frequency(images):
    white, coloured = (images(snr=1e-6, coloured=coloured)[0] for coloured in (False, True))
    assert coloured.var() == pytest.approx(white.var(), rel=0.05)
    power = np.mean(np.abs(np.fft.rfft2(coloured)) ** 2, 0)
    assert power[0, 1] > 1.5 * power[8, 8]


def test_a_micrograph_has_one_level_of_noise(images):
    even, uneven = (images(snr=1e-12, noise_sd=sd)[0].std((1, 2)) for sd in (0, 0.3))
    levels = (uneven / even).reshape(-1, 50)
    assert levels.std(1).max() < 1e-3 < 0.1 < levels.std()


def test_neighbours_lie_at_the_edge(images):
    added = np.mean((images(neighbours=2)[0] - images()[0]) ** 2, 0)
    assert added[0].mean() > 5 * added[6:11, 6:11].mean()


def test_preferred_views_crowd_about_one_direction(images):
    views = tc.cryoem.read_particles(images(preferred=0.6)[1].path).rotation[:, 2]
    assert np.linalg.norm(views.mean(0)) == pytest.approx(0.6, abs=4 / np.sqrt(3 * COUNT))


def test_an_absent_foot_takes_its_mass_along(tmp_path):
    truth = tc.cryoem.simulate(tmp_path, COUNT, 32, 1e12, absent=0.3, seed=0)
    has_foot = truth.latent[:, 1] == 1
    mass = mrcfile.read(tmp_path / "particles.mrcs").sum((1, 2))
    assert has_foot.mean() == pytest.approx(0.7, abs=4 * np.sqrt(0.21 / COUNT))
    assert mass[~has_foot].mean() / mass[has_foot].mean() == pytest.approx(23 / 27, rel=0.01)
    assert truth.volume([0, 0]).sum() / truth.volume([0, 1]).sum() == pytest.approx(23 / 27, rel=0.01)


@pytest.mark.parametrize("flaw", [{"junk": 10}, {"angle_sd": -1}, {"shift_sd": np.nan}, {"neighbours": 0.5}])
def test_an_impossible_imperfection_is_named(flaw):
    with pytest.raises(tc.InputError, match=next(iter(flaw))):
        Imperfections.ordinary(**flaw)
