"""Many short chains are judged in superchains, each of which began at one point."""

import numpy as np
import simple

from torchcal.inference.convergence import Mixing, Run, complaints, diagnostic
from torchcal.inference.strategy import found_several_modes
from torchcal.inference.targets.target import Target
from torchcal.seeds import torch_generator


def chains(count, length, correlation, starts):
    """Of a unit normal, after 20 steps of warm-up."""
    rng = np.random.default_rng(0)
    x = np.repeat(starts, count // len(starts))
    draws = []
    for _ in range(20 + length):
        draws.append(x := correlation * x + np.sqrt(1 - correlation**2) * rng.normal(size=count))
    return np.stack(draws[20:], 1)[..., None]


def verdict(theta, ess):
    return complaints(Run(theta, np.zeros(theta.shape[:2], dtype=bool)), ["x"], ess)


def test_chains_too_short_for_the_usual_rhat_pass_once_they_have_forgotten_their_start():
    theta = chains(1024, 20, 0.5, np.linspace(-5, 5, 32))
    assert diagnostic("rhat", theta) > 1.05
    assert verdict(theta, 4000) == []


def test_nested_rhat_is_that_of_arviz():
    theta = np.concatenate([chains(256, 11, 0.9, np.linspace(-5, 5, 32)), chains(256, 11, 0.5, [0.0]) ** 3], 2)
    expected = diagnostic("rhat_nested", theta, superchain_ids=np.arange(32).repeat(8))
    np.testing.assert_allclose(Mixing.of(theta).rhat, expected, rtol=1e-9)


def test_chains_that_remember_their_start_fail():
    assert "disagree about x" in verdict(chains(1024, 20, 0.9, np.linspace(-10, 10, 32)), 100)[0]


def test_a_faint_memory_of_the_start_limits_the_effective_size():
    """Superchains that differ by 0.1 leave the mean with an error of 0.1/√32, as 3,200 draws would."""
    theta = chains(2048, 20, 0, [0.0]) + np.resize([-0.1, 0.1], 32).repeat(64)[:, None, None]
    mixing = Mixing.of(theta)
    assert mixing.rhat < 1.01 and mixing.ess < 3 * 3200 < diagnostic("ess", theta)


def test_separate_modes_within_every_superchain_fail():
    theta = chains(1024, 40, 0, [0.0]) + np.resize([0, 0, 0, 10], 1024)[:, None, None]
    assert "effective samples" in verdict(theta, 12 * 1024)[0]
    assert found_several_modes(Run(theta, np.zeros(theta.shape[:2], dtype=bool), mixing=Mixing.of(theta)))


def test_a_superchain_starts_at_one_point():
    starts = Target(simple.problem()).starts(256, torch_generator(0)).view(32, 8, 2)
    assert starts.std(1).max() < 0.03 and starts.mean(1).std(0).min() > 0.3
