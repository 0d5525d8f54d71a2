"""Models from functions, and their sums, products and transforms."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Numbers, UserData
from torchcal.copies import on_copies
from torchcal.errors import InputError
from torchcal.execution import BlackBox, require_arguments, takes
from torchcal.models.composite import CombinedPredictor, PipedPredictor, own_values
from torchcal.models.function import FunctionPredictor
from torchcal.models.predictor import Predictor
from torchcal.parameters import Parameter, Parametric, unique
from torchcal.transforms import Transform, as_transform


class Axes(NamedTuple):
    """How figures show a model's x and y."""

    x_label: str = "x"
    y_label: str = "y"
    x_factor: float = 1.0
    log_y: bool = False


class Model(Parametric):
    """ym = fn(x, *values). A subclass with its own solver overrides `bind`.

    Args:
        fn: Written in torch for one parameter point. If it has an argument named `meta`, it receives the data set's.
        params: The parameters whose values it takes, in that order. An order that their names contradict is refused.
        pointwise: Promises that each prediction depends on its own x alone, so that grids of any lengths can share a
            call.
        domain: A function of the same values, true where the model has a meaning. Elsewhere the likelihood is zero.

    Example:
        ```python
        line = tc.Model(lambda x, a, b: a + b * x, [intercept, slope])
        line([0, 1, 2], 1.0, 0.5)  # [1, 1.5, 2]
        ```
    """

    def __init__(
        self,
        fn: Callable[..., ArrayLike] | None,
        params: Iterable[Parameter] = (),
        pointwise: bool = False,
        domain: Callable[..., ArrayLike] | None = None,
    ) -> None:
        super().__init__(params)
        if not callable(fn) and type(self).bind is Model.bind:
            raise InputError(f"A Model's first argument is a function fn(x, *values), not {fn!r}.")
        if len(unique(self.params)) < len(self.params):
            raise InputError(f"A Model lists a parameter twice: {[p.name for p in self.params]}. List each once.")
        if type(self).bind is Model.bind:
            require_arguments(fn, ["x"], self.params, "The model's function")
        self.fn = fn
        self.pointwise = pointwise
        self.domain = domain
        self.axes = Axes()

    def bind(self, x: UserData, meta: Mapping[str, UserData] | None = None) -> Predictor:
        """The model on the grid `x` of a data set with this `meta`. Whatever depends on those alone is set up once."""
        assert self.fn is not None  # a subclass that has no function overrides this method
        return FunctionPredictor(self.fn, self.params, x, meta or {}, self.pointwise)

    def forward(self, x: UserData, *values: ArrayLike, meta: Mapping[str, UserData] | None = None) -> Numbers:
        values = self.or_held(values)
        result = self.bind(x, meta)(*values)
        return x.new_tensor(result) if isinstance(x, Tensor) and not isinstance(result, Tensor) else result

    def of_x(self) -> Callable[..., Tensor] | None:
        """f(x, meta, *values) in torch, which is differentiable in x; None if the model is tied to a fixed grid."""
        if (fn := self.fn) is None or isinstance(fn, BlackBox) or type(self).bind is not Model.bind:
            return None
        f = cast(Callable[..., Tensor], partial(on_copies, fn))  # of a tensor x
        return (lambda x, meta, *v: f(x, *v, meta=meta)) if takes(fn, "meta") else (lambda x, meta, *v: f(x, *v))

    def __add__(self, other: "Model") -> "Model":
        return _Combined(operator.add, self, other) if isinstance(other, Model) else NotImplemented

    def __mul__(self, other: "Model") -> "Model":
        return _Combined(operator.mul, self, other) if isinstance(other, Model) else NotImplemented

    def __or__(self, transform: Transform | Callable[[Tensor], Tensor]) -> "Model":
        return _Piped(self, as_transform(transform))

    def __repr__(self) -> str:
        return f"{getattr(self.fn, '__name__', type(self.fn).__name__)}({', '.join(p.name for p in self.params)})"


def inherited_domain(models: Sequence[Model], params: list[Parameter]) -> Callable[..., Tensor] | None:
    """The `domain` of a model of `params` whose function calls these `models`, where a problem cannot see them."""
    parts = [part for model in models for part in model.modules() if isinstance(part, Model)]
    declared = [(part, part.domain) for part in parts if part.domain is not None]

    def contains(*values: Tensor) -> Tensor:
        answers = [on_copies(domain, *own_values(part, params, values)) for part, domain in declared]
        return torch.cat([torch.as_tensor(answer, device=values[0].device).reshape(-1) for answer in answers])

    return contains if declared and params else None


class _Combined(Model):
    def __init__(self, operation: Callable[[Tensor, Tensor], Tensor], left: Model, right: Model) -> None:
        super().__init__(None, unique(left.params, right.params))
        self.operation = operation
        self.left = left
        self.right = right
        self.axes = left.axes

    def bind(self, x: UserData, meta: Mapping[str, UserData] | None = None) -> Predictor:
        return CombinedPredictor(self.operation, self.left.bind(x, meta), self.right.bind(x, meta))

    def of_x(self) -> Callable[..., Tensor] | None:
        if (f := self.left.of_x()) is None or (g := self.right.of_x()) is None:
            return None
        return lambda x, meta, *v: self.operation(
            f(x, meta, *own_values(self.left, self.params, v)), g(x, meta, *own_values(self.right, self.params, v))
        )

    def __repr__(self) -> str:
        return f"({self.left} {'+' if self.operation is operator.add else '*'} {self.right})"


class _Piped(Model):
    def __init__(self, model: Model, transform: Transform) -> None:
        super().__init__(None, unique(model.params, transform.params))
        self.model = model
        self.transform = transform
        self.axes = model.axes

    def bind(self, x: UserData, meta: Mapping[str, UserData] | None = None) -> Predictor:
        return PipedPredictor(self.model.bind(x, meta), self.transform)

    def of_x(self) -> Callable[..., Tensor] | None:
        if (f := self.model.of_x()) is None:
            return None
        return lambda x, meta, *v: on_copies(
            self.transform.fn,
            f(x, meta, *own_values(self.model, self.params, v)),
            *own_values(self.transform, self.params, v),
        )

    def __repr__(self) -> str:
        return f"({self.model} | {self.transform})"
