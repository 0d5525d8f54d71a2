"""Lets vmap pass through code that does its own batching."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchcal.autograd import Mapped, Saved
from torchcal.copies import kept
from torchcal.internals import is_mapped


def batched(fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes `fn`, which takes leading dimensions itself, usable in a callable that is written for one point.

    Under vmap, `fn` is called once with the mapped dimension in front of every tensor argument. It sees
    ordinary tensors, so it may branch on their values, and `torch.autograd` differentiates it as usual.

    Args:
        fn: Of tensors with any leading dimensions, which its result must keep.

    Returns:
        A function with the same arguments.

    Example:
        ```python
        def smallest(matrices):
            return torch.linalg.eigvalsh(matrices)[..., 0]

        model = tc.Model(lambda x, a: x * tc.batched(smallest)(a * coupling + levels), [a])
        ```
    """

    def call(*arguments: object) -> Tensor:
        return _Bridge.apply(call, *arguments) if is_mapped(*arguments) else fn(*arguments)

    return call


class _Bridge(torch.autograd.Function):
    """Applied to mapped tensors only, so only its vmap rule ever runs."""

    @staticmethod
    def forward(*arguments: object) -> Tensor:
        raise NotImplementedError("tc.batched works under vmap alone; differentiate with torch.autograd, outside it.")

    @staticmethod
    def setup_context(ctx: Saved, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def vmap(
        info: Mapped, in_dims: tuple[int | None, ...], call: Callable[..., Tensor], *arguments: object
    ) -> tuple[Tensor, int]:
        def leading(value: object, dim: int | None) -> object:
            if not isinstance(value, Tensor):
                return value
            if dim is not None:
                return value.movedim(dim, 0).clone()
            # A matrix may be too large to repeat for each row. Writing into its expanded view raises.
            rows = value.expand(info.batch_size, *value.shape)
            return rows.clone() if value.ndim < 2 else rows

        return kept(call(*map(leading, arguments, in_dims[1:]))), 0
