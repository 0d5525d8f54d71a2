"""Derivatives at one point of functions that take rows, from one copy of the point for each direction."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_ROWS_PER_COPY = 16  # a derivative of a derivative takes about the memory of this many plain evaluations


def _copies(point: Tensor, chunk_rows: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The unit directions, a chunk at a time, with a copy of the point for each."""
    identity = torch.eye(len(point), dtype=point.dtype, device=point.device)
    for directions in identity.split(max(1, chunk_rows // _ROWS_PER_COPY)):
        yield directions, point.detach().expand(len(directions), -1).clone().requires_grad_()


def hessian(density: Callable[[Tensor], Tensor], point: Tensor, chunk_rows: int) -> Tensor:
    rows = []
    with torch.enable_grad():
        for directions, copies in _copies(point, chunk_rows):
            (gradient,) = torch.autograd.grad(density(copies).sum(), copies, create_graph=True)
            if gradient.requires_grad:
                rows.append(torch.autograd.grad(gradient, copies, directions, materialize_grads=True)[0])
            else:
                rows.append(0 * copies)
    matrix = torch.cat(rows).detach()
    return (matrix + matrix.mT) / 2


def jacobian(fn: Callable[[Tensor], Tensor], point: Tensor, chunk_rows: int) -> Tensor:
    """(outputs, inputs), as the derivative of a vector-Jacobian product in its vector: solvers have no forward mode."""
    columns = []
    with torch.enable_grad():
        for directions, copies in _copies(point, chunk_rows):
            outputs = fn(copies) + 0 * copies.sum(1, keepdim=True)
            vector = torch.zeros_like(outputs, requires_grad=True)
            (product,) = torch.autograd.grad(outputs, copies, vector, create_graph=True)
            columns.append(torch.autograd.grad(product, vector, directions)[0])
    return torch.cat(columns).mT
