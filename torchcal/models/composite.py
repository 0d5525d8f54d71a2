"""Predictors made of others. Like parts are compiled together, however each whole was put together."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from torch import Tensor, nn

from torchcal.copies import on_copies
from torchcal.execution import Call, Calls, Setup
from torchcal.models.predictor import Member, Predictor, compile_predictors
from torchcal.parameters import Parameter, unique
from torchcal.parameters.parameter import HasParams
from torchcal.rows import mapped_or_looped
from torchcal.transforms import OfPrediction, Transform

Operation = Callable[[Tensor, Tensor], Tensor]


def own_values(part: HasParams, params: list[Parameter], values: Sequence[Tensor]) -> list[Tensor]:
    return [values[params.index(p)] for p in part.params]


class CombinedPredictor(Predictor):
    def __init__(self, operation: Operation, left: Predictor, right: Predictor) -> None:
        super().__init__(unique(left.params, right.params))
        self.operation = operation
        self.left = left
        self.right = right

    def rows(self, values: Sequence[Tensor], mapped: bool) -> Tensor:
        left, right = (part.rows(own_values(part, self.params, values), mapped) for part in (self.left, self.right))
        return self.operation(left.to(values[0]), right.to(values[0])) if values else self.operation(left, right)

    def kind(self) -> object:
        return self.operation

    @classmethod
    def stack(cls, members: Sequence[Member], setup: Setup) -> nn.Module:
        left = compile_predictors([m._replace(predictor=m.predictor.left) for m in members], setup)
        right = compile_predictors([m._replace(predictor=m.predictor.right) for m in members], setup)
        return _Combination(members[0].predictor.operation, left, right)


class _Combination(nn.Module):
    def __init__(self, operation: Operation, left: nn.Module, right: nn.Module) -> None:
        super().__init__()
        self.operation = operation
        self.left = left
        self.right = right

    def forward(self, theta: Tensor) -> Tensor:
        return self.operation(self.left(theta), self.right(theta))


class PipedPredictor(Predictor):
    def __init__(self, inner: Predictor, transform: Transform) -> None:
        super().__init__(unique(inner.params, transform.params))
        self.inner = inner
        self.transform = transform

    def rows(self, values: Sequence[Tensor], mapped: bool) -> Tensor:
        ym = self.inner.rows(own_values(self.inner, self.params, values), mapped)
        ym = ym.to(values[0]).expand(len(values[0]), -1) if values else ym
        own = own_values(self.transform, self.params, values)
        return mapped_or_looped(partial(on_copies, self.transform.fn), [ym, *own])

    @classmethod
    def stack(cls, members: Sequence[Member], setup: Setup) -> nn.Module:
        inner = compile_predictors([m._replace(predictor=m.predictor.inner) for m in members], setup)
        starts = np.cumsum([0, *(m.size for m in members)])
        calls = [
            Call(
                OfPrediction(p.transform),
                p.transform.params,
                start + np.arange(size),
                f"the transform of {label}",
            )
            for (p, size, label), start in zip(members, starts, strict=False)
        ]
        return _Pipe(inner, Calls(calls, setup, {"ym": inner(setup.probes[:2]).expand(2, -1)}))


class _Pipe(nn.Module):
    def __init__(self, inner: nn.Module, transforms: Calls) -> None:
        super().__init__()
        self.inner = inner
        self.transforms = transforms

    def forward(self, theta: Tensor) -> Tensor:
        return self.transforms(theta, {"ym": self.inner(theta).expand(len(theta), -1)})
