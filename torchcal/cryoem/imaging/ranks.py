"""Sums over the ranks of torch.distributed, each of which reads its share of the particles."""

import torch.distributed as dist
from torch import Tensor

from torchcal.devices import for_collective


def place() -> tuple[int, int]:
    """This rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def total(tensor: Tensor) -> Tensor:
    """In place, and in pieces, since the backend buffers what it sends."""
    if place()[1] > 1:
        for piece in tensor.view(-1).split(2**22):
            _reduce(piece, dist.ReduceOp.SUM)
    return tensor


def least(tensor: Tensor) -> Tensor:
    if place()[1] > 1:
        _reduce(tensor, dist.ReduceOp.MIN)
    return tensor


def _reduce(tensor: Tensor, operation: dist.ReduceOp.RedOpType) -> None:
    sent = for_collective(tensor)
    dist.all_reduce(sent, operation)
    tensor.copy_(sent)
