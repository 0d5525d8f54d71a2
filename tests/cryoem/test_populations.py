"""Densities, classes and default states, from latents whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import torchcal as tc
from torchcal.cryoem.latent.lowrank import Embedding
from torchcal.cryoem.latent.nuisances import Nuisances
from torchcal.cryoem.states.populations import find_populations
from torchcal.cryoem.states.space import Given, Space
from torchcal.cryoem.states.targets import default_targets

COUNT = 4000


def observed(truth, sd, junk=None, stated=1):
    """A given latent: the truth plus noise whose size differs among the particles."""
    rng = np.random.default_rng(1)
    truth = np.reshape(truth, (COUNT, -1))
    sd = sd * rng.uniform(0.7, 1.3, truth.shape)
    given = Given(
        torch.tensor(truth + sd * rng.normal(size=truth.shape)), torch.tensor(stated * sd) if sd.any() else None
    )
    nuisances = Nuisances(torch.ones(COUNT), torch.zeros(COUNT) if junk is None else torch.tensor(junk), 0.0, 0.0)
    return Space(given, None, nuisances, torch.eye(truth.shape[1], dtype=torch.float64))


def analysed(space):
    populations = find_populations(space.measured(), space.weights.numpy(), space.others().numpy())
    return populations, default_targets(space, populations, None, seed=0)


def drawn(distribution, *shape):
    return distribution.rvs((COUNT, *shape), random_state=np.random.default_rng(0))


@pytest.mark.parametrize(("share", "sd"), [(0.5, 0.35), (0.3, 0.4), (0.05, 0.15), (0.01, 0.05), (0.3, 0)])
def test_two_classes_come_out_as_two_states_with_their_shares(share, sd):
    truth = drawn(stats.bernoulli(share))
    populations, targets = analysed(observed(truth, sd))
    np.testing.assert_allclose(populations.shares, [1 - truth.mean(), truth.mean()], atol=min(0.05, share / 2))
    np.testing.assert_allclose(targets.latent[:, 0], [0, 1], atol=0.1)
    assert (targets.labels.numpy() == populations.labels).all()
    # The probabilities are calibrated: they foretell the share of right labels, to 4 binomial sd.
    expected = populations.probability.max(1).mean()
    assert abs((populations.labels == truth).mean() - expected) < 4 * np.sqrt(expected * (1 - expected) / COUNT) + 0.01


@pytest.mark.parametrize("sd", [0, 0.6])
@pytest.mark.parametrize(
    "shape",
    [stats.uniform(0, 3.5), stats.arcsine(0, 3), stats.norm(), stats.expon(), stats.t(2.5)],
    ids=lambda d: d.dist.name,
)
def test_a_continuous_latent_is_one_population_whose_states_each_have_2_per_cent(shape, sd):
    populations, targets = analysed(observed(drawn(shape), sd))
    assert populations.shares.tolist() == [1] and (targets.latent[:, 0].diff() > 0).all()
    assert len(targets.latent) == 8 and targets.labels.bincount().min() >= 0.02 * COUNT


def test_the_density_has_the_width_of_the_truth_and_not_that_of_the_noisy_points():
    populations, _ = analysed(observed(drawn(stats.norm([0, 0], [1, 0.7]), 2), 1.0))
    plane = populations.plane_density
    profiles = [*zip(populations.grid, populations.density, strict=True), (populations.plane[1], plane.sum(0))]
    for (grid, density), sd in zip(profiles, [1, 0.7, 0.7], strict=True):
        excess = np.average(grid**2, weights=density) - sd**2
        assert abs(excess) < 0.25  # of the noise's 1
    assert np.trapezoid(populations.density, populations.grid) == pytest.approx(1, abs=0.01)


def test_noise_that_is_stated_too_large_makes_no_classes():
    populations, _ = analysed(observed(drawn(stats.uniform(0, 3.5)), 0.3, stated=2.8))
    assert len(populations.shares) == 1


def test_the_ends_of_a_curved_path_are_no_classes_though_they_look_so_along_a_line():
    angle = np.pi * drawn(stats.beta(0.4, 0.4))
    for bend, classes in (0, 2), (1, 1):
        space = observed(np.c_[np.cos(angle), bend * np.sin(angle)], 0.6)
        assert len(analysed(replace(space, axes=space.axes[:, :1]))[0].shares) == classes


def test_three_classes_in_a_plane():
    corners = np.array([[0, 0], [0.4, 1], [1, 0.2]])
    labels = np.random.default_rng(0).choice(3, COUNT, p=[0.5, 0.1, 0.4])
    populations, targets = analysed(observed(corners[labels], 0.17))
    np.testing.assert_allclose(populations.shares, np.bincount(labels) / COUNT, atol=0.02)
    np.testing.assert_allclose(targets.latent, corners, atol=0.05)


def test_a_class_that_moves_gets_the_other_states():
    is_moving = drawn(stats.bernoulli(0.9))
    truth = np.c_[is_moving, is_moving * np.random.default_rng(2).uniform(-1, 1, COUNT)]
    space = observed(truth, 0.1)
    populations, targets = analysed(space)
    assert len(populations.shares) == 2 and targets.latent[:, 0].round().tolist() == [0] + [1] * 7
    assert [len(default_targets(space, populations, count, seed=0).latent) for count in (1, 11)] == [1, 11]


def test_junk_is_no_class_and_has_no_state():
    is_junk = drawn(stats.bernoulli(0.1))
    populations, targets = analysed(
        observed(np.random.default_rng(2).normal(size=COUNT) + 12 * is_junk, 0.2, 1.0 * is_junk)
    )
    assert len(populations.shares) == 1 and targets.latent.max() < 4


def test_the_likelihood_is_recovered_from_a_fitted_posterior():
    rng = np.random.default_rng(0)
    values, root = torch.tensor(rng.normal(size=(5, 2))), torch.tensor(rng.normal(size=(5, 2, 2)))
    noise, prior = root @ root.mT + 0.1 * torch.eye(2), torch.tensor([[2.0, 0.3], [0.3, 1]]).double()
    covariance = (noise.inverse() + prior.inverse()).inverse()
    mean = (covariance @ torch.linalg.solve(noise, values)[..., None])[..., 0]
    nuisances = Nuisances(torch.ones(5), torch.zeros(5), 0.0, 0.0)
    axes = torch.tensor([[1.0, 2], [0, 3]]).double()
    embedding = Embedding(mean[:, None], covariance, prior, torch.ones(2), 1.0, nuisances, True)
    measured = Space(None, embedding, nuisances, axes).measured()
    np.testing.assert_allclose(measured.values, (values - mean.mean(0)) @ axes, atol=1e-3)
    np.testing.assert_allclose(measured.noise, axes.T @ noise @ axes, rtol=1e-3)


def test_a_subunit_that_some_particles_lack_gives_two_states_from_the_images(tmp_path):
    imperfections = tc.cryoem.Imperfections.ordinary(junk=0.05)
    truth = tc.cryoem.simulate(tmp_path, 1000, 16, snr=1.0, swing=0, absent=0.3, imperfections=imperfections, seed=0)
    states = tc.cryoem.preimage(truth.path, pad=1)
    table = states.table()
    is_good = truth.junk == 0
    is_absent = truth.latent[is_good, -1] == truth.latent[:, -1].min()
    rarer = states.populations.shares.argmin()
    assert len(states.maps) == 2 and states.populations.shares[rarer] == pytest.approx(is_absent.mean(), abs=0.05)
    assert ((table.state[is_good] == rarer) == is_absent).mean() > 0.9
    assert table.junk[~is_good].mean() > 0.5 > table.junk[is_good].mean()
    assert np.corrcoef(table.contrast[is_good], truth.contrast[is_good])[0, 1] > 0.7
