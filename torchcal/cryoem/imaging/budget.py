"""The memory that a job may use, and how to cut the job to fit it."""

import math
import os
import re

import torch

from torchcal.cryoem.imaging import ranks
from torchcal.errors import InputError
from torchcal.memory import installed_memory
from torchcal.ops.voxel import channels_of

_THINNEST = 8  # planes in a slab
_PLACING = 5  # the cost of placing an image's pixels in the grid, over that of reading it


def in_bytes(memory: float | str | None, device: torch.device) -> int:
    """`memory` is in GB, or text such as "500MB". By default, half of what this rank could have."""
    if memory is None:
        size = installed_memory() / 2 / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        size = min(size, torch.cuda.mem_get_info(device)[0] * 0.8) if device.type == "cuda" else size
    elif match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([KMGT])I?B?)?", str(memory).strip().upper()):
        size = float(match[1]) * 1024 ** (1 + "KMGT".index(match[2] or "G"))
        if size > installed_memory():
            raise InputError(
                f"A budget of {size / 2**30:.3g} GB is more than the {installed_memory() / 2**30:.3g} GB here."
            )
    else:
        raise InputError(f"The memory budget is a number of GB, or a size such as 500MB, not {memory!r}.")
    return int(ranks.least(torch.tensor(int(size))))  # all ranks must cut the job alike


def cut(
    budget: int, size: int, systems: int, terms: int, kept: int, held: int, device: torch.device
) -> tuple[int, int]:
    """How many systems and how many planes of a grid one pass takes. `held` bytes are in use throughout."""
    plane = size * (size // 2 + 1)
    moments = 2 * 8 * plane * channels_of(terms)  # of both half-sets, for one plane of one system
    solutions = 3 * plane * size * (8 * (1 + kept) + 4)  # of one system
    transforms = 48 * plane * size  # the moments are gone by then

    def needed(chunk: int, depth: int) -> int:
        return held + chunk * solutions + max(transforms, chunk * depth * moments)

    thinnest = min(size, _THINNEST)
    if budget < needed(1, thinnest):
        raise InputError(
            f"This job needs at least {needed(1, thinnest) / 2**20:.0f} MB, and the budget is {budget / 2**20:.0f} MB. "
            "Raise --memory, or lower --box or --pad."
        )
    plans = []
    for chunks in range(1, systems + 1):
        chunk = math.ceil(systems / chunks)
        if needed(chunk, thinnest) <= budget:
            slabs = math.ceil(size / ((budget - needed(chunk, 0) + transforms) // (chunk * moments)))
            # Each pass reads the images. The CPU places each pixel again for each chunk, and a GPU for each slab.
            cost = chunks * slabs + _PLACING * (chunks if device.type == "cpu" else slabs)
            plans.append((cost, chunk, math.ceil(size / slabs)))
    return min(plans)[1:]
