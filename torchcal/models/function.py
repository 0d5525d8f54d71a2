"""The predictor of a plain function."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import Converter, UserData, as_tensor, call_on_data, numeric_or_opaque
from torchcal.copies import on_copies, separate
from torchcal.execution import Call, CallFunction, Calls, Context, Setup, failure, takes
from torchcal.models.predictor import Member, Predictor
from torchcal.parameters import Parameter
from torchcal.rows import mapped_or_looped


class FunctionPredictor(Predictor):
    def __init__(
        self,
        fn: Callable[..., ArrayLike],
        params: Sequence[Parameter],
        x: UserData,
        meta: Mapping[str, UserData],
        pointwise: bool,
    ) -> None:
        super().__init__(params)
        self.call = _OfGrid(fn, list(meta))
        self.x = separate(numeric_or_opaque(x))
        self.meta = separate(meta) if self.call.meta_keys else meta
        self.pointwise = pointwise

    def data(self, name: str) -> UserData:
        if name == "x":
            return self.x
        value = self.meta[name.removeprefix("meta:")]
        # Floats become tensors, so that data sets which differ in them share a call. Integers may be counts.
        if isinstance(value, float | np.floating | np.ndarray | Tensor):
            value = numeric_or_opaque(value)
        is_scalar = isinstance(value, Tensor) and value.ndim == 0
        return value.expand(len(self.x)) if self.pointwise and is_scalar else value

    def rows(self, values: Sequence[Tensor], mapped: bool) -> Tensor:
        like = values[0] if values else next(self.parameters(), None)

        def context(convert: Converter) -> Context:
            def read(name: str) -> UserData:
                value = self.data(name)
                return convert(as_tensor(value, like) if isinstance(value, Tensor) else value)

            return Context(read, 0)

        with failure("the model"):
            if values:
                c = context(lambda value: value)
                result = mapped_or_looped(lambda *point: as_tensor(on_copies(self.call, c, *point), like), values)
            else:
                result = as_tensor(call_on_data(self.call, context), like)[None]
        return result[:, None].expand(-1, len(self.x)) if result.ndim == 1 else result

    @classmethod
    def stack(cls, members: Sequence[Member], setup: Setup) -> nn.Module:
        calls = [
            Call(p.call, p.params, np.arange(size), f"the model of {label}", p.data, pointwise=p.pointwise)
            for p, size, label in members
        ]
        return Calls(calls, setup)


class _OfGrid(CallFunction):
    """fn(x, *values) as a call on a context."""

    def __init__(self, fn: Callable[..., ArrayLike], meta_keys: list[str]) -> None:
        super().__init__()
        self.fn = fn
        self.meta_keys = meta_keys if takes(fn, "meta") else None

    def likeness(self) -> Hashable:
        return _OfGrid, id(self.fn), frozenset(self.meta_keys or ())

    def forward(self, c: Context, *values: Tensor) -> ArrayLike:
        return self.fn(c.x, *values) if self.meta_keys is None else self.fn(c.x, *values, meta=_Meta(c, self.meta_keys))


class _Meta(Mapping[str, UserData]):
    def __init__(self, context: Context, names: list[str]) -> None:
        self.context = context
        self.names = names

    def __getitem__(self, key: str) -> UserData:
        if key not in self.names:
            raise KeyError(f"{key!r} is not in the data set's meta, which has {self.names}")
        return self.context.meta(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)
