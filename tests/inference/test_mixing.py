"""The diagnostics of many columns at once are ArviZ's."""

import numpy as np
import pytest
from scipy import signal

from torchcal.inference.agreement import excursion_shortfall
from torchcal.inference.convergence import diagnostic
from torchcal.inference.mixing import rhat_and_ess, suspects


def autoregressions(shape, memories):
    noise = np.random.default_rng(0).normal(size=(len(memories), *shape))
    return np.stack([signal.lfilter([1], [1, -memory], own) for memory, own in zip(memories, noise, strict=True)], -1)


@pytest.mark.parametrize("shape", [(4, 4), (4, 9), (8, 30), (5, 1001), (32, 600)])
def test_rhat_and_ess_are_arvizs(shape):
    chains = autoregressions(shape, np.linspace(-0.95, 1, 14))
    chains[..., 1] = chains[..., 1].round()  # ties, as rejected moves make
    chains[0, :, 2] *= 3
    chains[0, :, 3] += 3
    chains[..., 4] = 7
    chains[1, 0, 5] = np.nan
    rhat, ess = rhat_and_ess(chains)
    np.testing.assert_allclose(ess, diagnostic("ess", chains), rtol=1e-9)
    varying = np.arange(14) != 4  # where R-hat is rounding over rounding
    np.testing.assert_allclose(rhat[varying], diagnostic("rhat", chains)[varying], rtol=1e-9)


def test_the_suspects_include_a_slow_column_a_shifted_one_and_a_wide_one():
    chains = autoregressions((8, 400), np.where(np.arange(300) == 17, 0.7, 0))
    chains[0, :, 99] += 0.5
    chains[0, :, 250] *= 1.5
    assert {17, 99, 250} <= set(suspects(chains, 12))


def test_one_excursion_to_a_small_mode_leaves_a_width_unknown_and_a_heavy_tail_does_not():
    chains = autoregressions((64, 301), [0, 0, 0])
    chains[..., 0] /= chains[..., 1]
    chains[..., 1] = np.exp(0.6 * chains[..., 1])
    chains[9, 30:75, 1] += 15  # a chain that lingers in a skewed tail
    assert excursion_shortfall(chains, 4000)[0] <= 1
    chains[5, 30:75, 2] -= 12  # which widens it by 15%, and which ranks barely see
    assert rhat_and_ess(chains)[0].max() < 1.01
    shortfall, column = excursion_shortfall(chains, 4000)
    assert shortfall > 10 and column == 2
