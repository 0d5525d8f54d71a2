"""From a user's `seed=` to random generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from torchcal.modes import exclusive

Seed = int | np.random.Generator | None


def integer_seed(seed: Seed) -> int:
    return int(np.random.default_rng(seed).integers(2**63))


def torch_generator(seed: Seed, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(integer_seed(seed))


@contextmanager
def seeded(seed: Seed) -> Iterator[None]:
    """For code that draws from torch's global generators: seeds them, and puts them back afterwards."""
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with exclusive(), torch.random.fork_rng(devices):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[d] for d in devices)):
            generator.manual_seed(seed := integer_seed(seed))
        yield
