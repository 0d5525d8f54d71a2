"""For simulators too slow to sample: designs, cached runs, and an emulator in `emulator`, which imports gpytorch."""

from torchcal.emulator.designs import design
from torchcal.emulator.runs import simulate

__all__ = ["design", "simulate"]
