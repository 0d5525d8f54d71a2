"""Pyro distributions from functions of rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
import torch
from pyro import poutine
from pyro.distributions import TorchDistribution
from torch import Size, Tensor
from torch.autograd.function import once_differentiable
from torch.distributions import constraints

from torchcal.arrays import ArrayLike, as_tensor
from torchcal.execution import batched
from torchcal.internals import is_mapped, outside_jit
from torchcal.linalg import Covariance
from torchcal.linalg.covariance import Blocks
from torchcal.linalg.indexing import Partition
from torchcal.modes import default_dtype
from torchcal.parameters import Parameter


class FromRows(TorchDistribution):
    """Gives Pyro's broadcasting to `score(value, *arguments)` and `draw(*arguments)`, which take rows.

    Each argument comes with the number of its own, trailing dimensions. The others form the batch.
    A single value that is scored against the whole batch reaches `score` as it is, without rows.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(
        self,
        score: Callable[..., Tensor],
        draw: Callable[..., Tensor],
        arguments: Sequence[tuple[Tensor, int]],
        event_shape: Sequence[int],
        support: constraints.Constraint = constraints.real_vector,
        batch_shape: Sequence[int] = (),
    ) -> None:
        self.score = score
        self.draw = draw
        self.arguments = arguments
        self._support = support
        batch = torch.broadcast_shapes(tuple(batch_shape), *(a.shape[: a.ndim - own] for a, own in arguments))
        super().__init__(batch, Size(event_shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self._support

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "FromRows":
        return FromRows(self.score, self.draw, self.arguments, self.event_shape, self._support, batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        like = self.arguments[0][0]
        leading = value.shape[: value.ndim - self.event_dim]
        value = as_tensor(value, like)
        batch = torch.broadcast_shapes(self.batch_shape, leading)
        with default_dtype(like.dtype):
            value = _rows(value, self.event_dim, batch) if leading else value
            return self._scored(value, [_rows(*a, batch) for a in self.arguments]).reshape(batch)

    def _scored(self, value: Tensor, arguments: Sequence[Tensor]) -> Tensor:
        """(rows,). `score` may branch on its values, so the points of an enclosing vmap become more rows."""
        if torch.jit.is_tracing():
            return _Untraced.apply(lambda value, *rest: self._scored(value, rest), value, *arguments)
        if not is_mapped(value, *arguments):
            return self.score(value, *arguments).expand(len(arguments[0]))
        is_shared = value.ndim == self.event_dim and not is_mapped(value)
        tensors = arguments if is_shared else [*arguments, value.expand(len(arguments[0]), *self.event_shape)]

        def score(*mapped: Tensor) -> Tensor:
            leading = mapped[0].shape[: mapped[0].ndim - self.arguments[0][1]]
            rows = [tensor.flatten(0, len(leading) - 1) for tensor in mapped]
            return self._scored(value if is_shared else rows.pop(), rows).reshape(leading)

        return batched(score)(*tensors)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        batch = Size(sample_shape) + self.batch_shape
        with default_dtype(self.arguments[0][0].dtype):
            return self.draw(*(_rows(*a, batch) for a in self.arguments)).reshape(batch + self.event_shape)


class _Kept(Protocol):
    graph: tuple[Tensor, ...]


class _Untraced(torch.autograd.Function):
    """torch.jit keeps this as a call of Python. It cannot follow vmap, and would bake in a branch or a native call."""

    @staticmethod
    def forward(ctx: _Kept, fn: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        with outside_jit(), torch.enable_grad(), default_dtype(arguments[-1].dtype):
            leaves = [a.detach().requires_grad_() if a.requires_grad else a for a in arguments]
            result = fn(*leaves)
            value = result.detach()
        ctx.graph = (result, *leaves)  # which the jit would take for constants, if they were saved as usual
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: _Kept, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        result, *leaves = ctx.graph
        varying = [leaf for leaf in leaves if leaf.requires_grad]
        found = iter(torch.autograd.grad(result, varying, cotangent, allow_unused=True) if result.requires_grad else ())
        return None, *(next(found, None) if leaf.requires_grad else None for leaf in leaves)


def _rows(value: Tensor, own: int, batch: Size) -> Tensor:
    shape = value.shape[value.ndim - own :]
    return value.expand(batch + shape).reshape(batch.numel(), *shape)


def of_likelihood(
    log_prob: Callable[..., Tensor],
    sample: Callable[..., Tensor],
    mean: ArrayLike,
    cov: ArrayLike,
    values: Iterable[tuple[ArrayLike, Parameter]],
) -> FromRows:
    """From a likelihood's two methods, and their arguments with any leading dimensions."""
    mean = as_tensor(mean, mean if isinstance(mean, Tensor) and mean.is_floating_point() else None)
    cov = as_tensor(cov, mean)
    size = mean.shape[-1]
    whole = Partition([np.arange(size)], size).to(mean.device)

    def factored(matrices: Tensor) -> Covariance:
        shared = matrices[:1] if cov.ndim == 2 else matrices
        return Covariance([Blocks(whole, [shared[:, None]])], size)

    return FromRows(
        lambda y, mean, matrices, *values: log_prob(y, mean, factored(matrices), *values),
        lambda mean, matrices, *values: sample(mean, factored(matrices), *values),
        [(mean, 1), (cov, 2), *((as_tensor(v, mean), len(p.shape)) for v, p in values)],
        (size,),
    )


def is_predicting() -> bool:
    """Whether a Pyro program runs under `Predictive`, which masks it and turns gradients off."""
    return poutine.get_mask() is False and not torch.is_grad_enabled()
