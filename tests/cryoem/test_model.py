"""A saved model, the trajectories that it gives, and the table of particles."""

import numpy as np
import pandas as pd
import pytest

import torchcal as tc
from torchcal.cryoem.latent import lowrank
from torchcal.cryoem.states.table import write_table


@pytest.fixture(scope="module")
def first(small):
    return tc.cryoem.preimage(small.path, states=3, box=12)


@pytest.fixture
def saved(first, tmp_path, monkeypatch):
    monkeypatch.delattr(lowrank, "fit_latent")
    first.model.save(tmp_path / "model.nc")
    return tmp_path / "model.nc"


def test_a_saved_model_repeats_the_result_without_a_fit_in_any_order_of_the_particles(first, saved):
    shuffled = first.particles[np.random.default_rng(0).permutation(len(first.particles))]
    again = tc.cryoem.preimage(shuffled, model=saved, states=3, box=12)
    pd.testing.assert_frame_equal(again.table(), first.table())
    np.testing.assert_allclose(again.maps[2].volume, first.maps[2].volume, atol=1e-5)
    assert str(again.verdict) == str(first.verdict)


def test_new_targets_in_a_larger_box(small, first, saved):
    line = np.polyfit(small.latent[:, 0], first.latent, 1)
    states = tc.cryoem.preimage(small.path, model=saved, targets=[np.polyval(line, z) for z in (-0.8, 0.8)])
    change, true = states.maps[1].volume - states.maps[0].volume, small.volume(0.8) - small.volume(-0.8)
    assert states.verdict.accepted and np.corrcoef(change.ravel(), true.ravel())[0, 1] > 0.7
    assert states.components.variance.shape == true.shape


def test_a_model_is_refused_for_other_particles_and_beside_a_latent(small, first, saved):
    turned, wider = tc.cryoem.read_particles(small.path), tc.cryoem.read_particles(small.path, pixel_size=9)
    turned.table.loc[:6, "rlnAnglePsi"] += 1
    for particles, message in (first.particles[1:], "has 399"), (turned, "7 of the model's"), (wider, "these 144.0 Å"):
        for use in tc.cryoem.preimage, tc.cryoem.trajectory:
            with pytest.raises(tc.InputError, match=message):
                use(particles, model=saved)
    for name, value in {"latent": small.latent, "latent_dim": 1, "independent": True, "resolution": 20}.items():
        with pytest.raises(tc.InputError, match=f"'{name}' cannot"):
            tc.cryoem.preimage(small.path, model=saved, **{name: value})


def test_a_folder_is_no_model(small, tmp_path):
    with pytest.raises(tc.InputError, match=r"is a folder.*model\.nc"):
        tc.cryoem.trajectory(small.path, tmp_path)


def test_a_trajectory_passes_through_the_true_maps_in_order(small):
    model = tc.cryoem.preimage(small.path, small.latent, independent=True, targets=[-0.9, 0, 0.9]).model
    for path, angles in ({"along": 0}, [-0.96, 0, 0.96]), ({"between": (2, 0)}, [0.9, 0, -0.9]):
        steps = np.diff(tc.cryoem.trajectory(small.path, model, frames=3, **path).volumes, axis=0)
        true = np.diff([small.volume(angle) for angle in angles], axis=0)
        shares = (steps * true).sum((1, 2, 3)) / (true**2).sum((1, 2, 3))
        assert ((shares > 0.5) & (shares < 1.5)).all()  # nearer to once than to not at all, or to twice


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ({"along": 9}, "no component 9"),
        ({"between": (0, 3)}, "no state 3"),
        ({"between": (1, 1)}, "two different states"),
        ({"along": 0, "between": (0, 1)}, "not both"),
        ({"frames": 1}, "from 2"),
    ],
)
def test_a_path_that_the_model_lacks(first, path, message):
    with pytest.raises(tc.InputError, match=message):
        tc.cryoem.trajectory(first.particles, first.model, **path)


def test_the_table_has_each_particles_latent_with_an_sd_of_the_right_size(small, first):
    table = first.table()
    assert table.image.tolist() == [f"{i + 1}@particles.mrcs" for i in range(400)]
    assert (table["class"] == 0).all()  # a swing has no classes
    assert (table.state == first.labels).all() and {"class", "contrast", "junk"} < set(table)
    # What the posterior means leave of the truth's variance is that of the posteriors.
    unexplained = 1 - np.corrcoef(table.latent_0, small.latent[:, 0])[0, 1] ** 2
    stated = (table.latent_sd_0**2).mean() / (table.latent_0.var() + (table.latent_sd_0**2).mean())
    assert 0.4 < np.sqrt(stated / unexplained) < 2


def test_names_and_uids_stay_as_they_are_in_the_written_table(tmp_path):
    names, uid = ['007@a,"b".mrcs', "=1+1.mrc", "1@=x.mrcs"], np.array([2**64 - 1, 2**63 + 1, 7], np.uint64)
    write_table(tmp_path / "particles.csv", pd.DataFrame({"image": names, "uid": uid}))
    read = pd.read_csv(tmp_path / "particles.csv")
    assert read.image.tolist() == [names[0], "./=1+1.mrc", names[2]] and read.uid.tolist() == uid.tolist()
