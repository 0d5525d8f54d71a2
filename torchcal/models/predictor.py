"""A model bound to its grid, and how many of them are compiled into one module."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import Numbers, as_numpy, as_tensor, in_kind_of
from torchcal.devices import widest
from torchcal.execution import Concatenation, Setup, batched
from torchcal.internals import is_mapped
from torchcal.modes import default_dtype
from torchcal.parameters import Parameter, Parametric


class Member(NamedTuple):
    predictor: Any
    size: int
    label: str


class Predictor(Parametric):
    """`predictor(*values)` is the prediction on the grid. Values may have leading dimensions, which broadcast.

    With no values it uses the held ones. A subclass gives `rows` and `stack`, whose module may be `Verifiable`.
    """

    def __init__(self, params: Sequence[Parameter]) -> None:
        super().__init__(params)
        self.shapes = [p.shape for p in params]

    def rows(self, values: Sequence[Tensor], mapped: bool) -> Tensor:
        """(rows, points) from values of shape (rows, *shape). `mapped` says that the call came through vmap."""
        raise NotImplementedError

    def kind(self) -> object:
        """Predictors of one kind are compiled together."""
        return type(self)

    @classmethod
    def stack(cls, members: Sequence[Member], setup: Setup) -> nn.Module:
        """A module from θ to the members' predictions end to end, which owns all that it needs."""
        raise NotImplementedError

    def forward(self, *values: ArrayLike) -> Numbers:
        values = self.or_held(values)
        shapes = self.shapes
        if values and not any(shapes) and all(isinstance(v, float) for v in values):
            # The usual call, in few operations.
            with default_dtype(torch.float64), torch.inference_mode():
                return as_numpy(self.rows(torch.from_numpy(np.array(values)[:, None]).unbind(), mapped=False))[0]
        like = next((v for v in values if isinstance(v, Tensor) and v.is_floating_point()), None)
        if not (mapped := is_mapped(*values)) and like is not None and like.dtype != torch.float64:
            like = widest(like)  # torch.tensor(45.0) is float32, which is no reason to lose precision
        tensors = [as_tensor(v, like) for v in values]
        leading = [t.shape[: t.ndim - len(shape)] for t, shape in zip(tensors, shapes, strict=True)]
        if len(set(leading)) > 1:
            common = torch.broadcast_shapes(*leading)
            tensors = [t.expand(*common, *shape) for t, shape in zip(tensors, shapes, strict=True)]

        def evaluate(*tensors: Tensor) -> Tensor:
            common = tensors[0].shape[: tensors[0].ndim - len(shapes[0])] if tensors else ()
            if len(common) == 1:
                return self.rows(tensors, mapped)
            result = self.rows([t.reshape(-1, *shape) for t, shape in zip(tensors, shapes, strict=True)], mapped)
            return result.reshape(*common, *result.shape[1:])

        with default_dtype(torch.float64 if like is None else like.dtype):
            result = batched(evaluate)(*tensors)
        return result if result.requires_grad else in_kind_of(result, *values)


@runtime_checkable
class Verifiable(Protocol):
    """A stacked module whose solver can check itself."""

    def verify(self, theta: Tensor) -> list[str]:
        """What is wrong with its accuracy at these rows of θ, if anything."""


class Stacked(Concatenation):
    """The modules that `Predictor.stack` made, end to end."""

    def verify(self, theta: Tensor) -> list[str]:
        return [complaint for part in self.parts if isinstance(part, Verifiable) for complaint in part.verify(theta)]


def compile_predictors(members: Sequence[Member], setup: Setup) -> Stacked:
    kinds = defaultdict(list)
    for i, member in enumerate(members):
        kinds[member.predictor.kind()].append(i)
    parts = [(members[same[0]].predictor.stack([members[i] for i in same], setup), same) for same in kinds.values()]
    return Stacked(parts, [member.size for member in members])
