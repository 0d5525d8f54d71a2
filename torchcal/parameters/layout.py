"""Which columns of θ belong to which parameter."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod

import numpy as np
from torch import Tensor, nn

from torchcal.arrays import hold
from torchcal.errors import InputError
from torchcal.parameters.parameter import Parameter, as_parameters


class Layout:
    def __init__(self, params: Sequence[Parameter]) -> None:
        self.params = list(params)
        self.labels = dict[Parameter, str]()
        seen = Counter[str]()
        for p in params:
            seen[p.name] += 1
            self.labels[p] = f"{p.name}_{seen[p.name]}" if p.is_auto_named and seen[p.name] > 1 else p.name
        self.names = [name for p in params for name in element_names(self.labels[p], p.shape)]
        for names in (self.labels.values(), self.names):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise InputError(
                    f"Duplicate parameter name {repeated[0]!r}: two different Parameter objects have it. "
                    "Use one object to share the parameter, or two names to keep them apart."
                )
        self.starts = np.cumsum([0, *(p.shape.numel() for p in params)])
        self.positions = {p: i for i, p in enumerate(params)}

    def columns(self, params: Parameter | Iterable[Parameter]) -> np.ndarray:
        columns: list[int] = []
        for p in as_parameters(params):
            if (i := self.positions.get(p)) is None:
                raise InputError(f"This Parameter object, {p.name!r}, is not part of the problem.")
            columns.extend(range(self.starts[i], self.starts[i + 1]))
        return np.array(columns, dtype=np.int64)


def element_names(name: str, shape: Sequence[int]) -> list[str]:
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(*shape)] if shape else [name]


class Gather(nn.Module):
    """From θ, the arguments of one function that several members call, each with its own parameters.

    An argument that all members share comes as (rows, *shape), any other as (rows, members, *shape).
    """

    columns: Tensor

    def __init__(self, layout: Layout, members: Sequence[Sequence[Parameter]]) -> None:
        super().__init__()
        slots = list(zip(*members, strict=True))
        self.shared = [all(p is slot[0] for p in slot) for slot in slots]
        slots = [slot[:1] if shared else slot for slot, shared in zip(slots, self.shared, strict=True)]
        self.shapes = [tuple(s[0].shape) if len(s) == 1 else (len(s), *s[0].shape) for s in slots]
        hold(self, columns=layout.columns(p for slot in slots for p in slot))

    def forward(self, theta: Tensor) -> Sequence[Tensor]:
        if not self.shapes:
            return ()
        chosen = theta.index_select(1, self.columns)
        if not any(self.shapes):
            return chosen.unbind(1)
        parts = chosen.split([prod(shape) for shape in self.shapes], 1)
        return [part.reshape(len(theta), *shape) for part, shape in zip(parts, self.shapes, strict=True)]
