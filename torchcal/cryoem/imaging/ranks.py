"""Sums over the ranks of torch.distributed, each of which reads its share of the particles."""

import torch.distributed as dist
from torch import Tensor


def place() -> tuple[int, int]:
    """This rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def total(tensor: Tensor) -> Tensor:
    """In place, and in pieces, since the backend buffers what it sends."""
    if place()[1] > 1:
        for piece in tensor.view(-1).split(2**22):
            dist.all_reduce(piece)
    return tensor


def least(tensor: Tensor) -> Tensor:
    if place()[1] > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MIN)
    return tensor
