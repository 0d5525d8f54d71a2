"""Posteriors and modes of a Problem."""

from torchcal.inference.approximate.mode import Mode, find_map
from torchcal.inference.hamiltonian.kernel import BatchedHMC
from torchcal.inference.posterior import Posterior
from torchcal.inference.runner import METHODS
from torchcal.inference.sampling import sample, sample_together

__all__ = ["METHODS", "BatchedHMC", "Mode", "Posterior", "find_map", "sample", "sample_together"]
