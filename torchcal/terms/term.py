"""One contribution to a covariance."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import UserData, as_numpy, as_tensor, call_on_data, hold, numeric_or_opaque, refer
from torchcal.copies import copied, on_copies
from torchcal.devices import widest
from torchcal.errors import InputError
from torchcal.execution import Context, require_arguments, takes
from torchcal.execution.context import Reader
from torchcal.parameters import Parameter, Parametric
from torchcal.parameters.joint import PriorLike

KINDS = ("diag", "mode", "matrix")


class Points(nn.Module):
    """What a term can be on: a data set, or a comparison."""

    if TYPE_CHECKING:  # at run time a dataclass would take this for its field's default

        @property
        def label(self) -> str: ...

    def __len__(self) -> int:
        raise NotImplementedError


On = Points | Sequence[Points] | None
Coords = Callable[..., object] | None

# Numbers, or a function fn(context, *values) that gives them.
Shape: TypeAlias = ArrayLike | Callable[..., ArrayLike]


class Factor(NamedTuple):
    fn: Callable[..., ArrayLike]
    params: Sequence[Parameter]


class Fixed(nn.Module):
    """Given numbers, as a callable."""

    values: Tensor

    def __init__(self, values: ArrayLike, owner: str) -> None:
        super().__init__()
        if not isinstance(tensor := numeric_or_opaque(values), Tensor) or not torch.isfinite(tensor).all():
            raise InputError(f"The values of {owner} must be finite numbers. Replace or remove the others.")
        hold(self, values=tensor)

    def forward(self, c: Context) -> Tensor:
        return self.values


class Term(Parametric):
    """A part v of the covariance, in comparison space.

    Args:
        fn: v: an array, or `fn(context, *values)` written in torch for one parameter point. A function of the data
            alone is evaluated once.
        params: The parameters whose values it takes.
        kind: "diag" adds diag(v²), "mode" adds v vᵀ, and "matrix" adds v, which must be symmetric.
        on: The comparison, its data set, or a list of them, that the term covers. By default its whole constraint.
        coords: A function of x, or of x and meta, whose result the term sees in the place of x.
        constant: Insists that v is of the data alone.
        name: For messages.

    Example:
        ```python
        published = tc.Term(covariance_matrix)
        drift = tc.Term(lambda c, size: size**2 * torch.exp(-abs(c.x[:, None] - c.x) / 20), [size])
        ```
    """

    on: On
    is_uniform = False  # whether v is known to be the same at every point

    def __init__(
        self,
        fn: Shape,
        params: Parameter | Iterable[Parameter] = (),
        kind: str = "matrix",
        on: On = None,
        coords: Coords = None,
        constant: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(params)
        if kind not in KINDS:
            raise InputError(f"A term's kind is one of {KINDS}, not {kind!r}.")
        self.kind = kind
        self.coords = coords
        self.constant = constant
        self.name = name or f"{kind} term"
        refer(self, on=on)
        if on is not None and not (self.targets and all(isinstance(target, Points) for target in self.targets)):
            raise InputError(f"on= takes a Comparison, a Dataset or a list of them, not {on!r}.")
        if type(self).factors is Term.factors:
            require_arguments(fn, ["context"], self.params, f"The function of a {self.name}")
        self.fn = fn if callable(fn) else self._fixed(fn)

    def _fixed(self, values: ArrayLike) -> Fixed:
        if self.params:
            raise InputError("A term given as an array takes no parameters. Give a function of them instead.")
        fixed = Fixed(values, f"a {self.name}")
        v = as_numpy(fixed.values)
        n = sum(map(len, self.targets)) or (len(v) if v.ndim else 1)
        if v.shape not in ([(n, n)] if self.kind == "matrix" else [(n,), ()]):
            raise InputError(
                f"A {self.name} on {n} points cannot have shape {v.shape}. "
                'kind="matrix" takes (n, n), and kind="diag" or "mode" takes (n,).'
            )
        if self.kind == "diag" and (v < 0).any():
            raise InputError('A term of kind="diag" takes standard deviations, which cannot be negative.')
        if self.kind == "matrix":
            require_symmetric(v, "a matrix term")
        return fixed

    @property
    def targets(self) -> list[Points]:
        """`on` as a list, which is empty if the term spans its constraint."""
        if self.on is None:
            return []
        return list(self.on) if isinstance(self.on, Sequence | nn.ModuleList) else [self.on]

    def factors(self) -> list[Factor]:
        """v is the product of these. A problem stacks like factors across terms."""
        return [Factor(self.fn, self.params)]

    def separated(self) -> "list[tuple[list[int], list[Factor]]] | None":
        """If v is a product of two matrices that each read some columns of x: those columns, and each one's factors."""
        return None

    def default_priors(self, context: Context) -> list[tuple[Parameter, PriorLike]]:
        """Priors, made from the data in the term's `context`, for parameters that the user has given none."""
        return []

    def through_coords(self, read: Reader) -> Reader:
        """Wraps a context's reader `read`, so that its x is `coords(x)`."""
        if (coords := self.coords) is None:
            return read

        def mapped(name: str) -> UserData:
            if name != "x":
                return read(name)
            meta = {"meta": lambda key: copied(read(f"meta:{key}"))} if takes(coords, "meta") else {}
            return numeric_or_opaque(call_on_data(partial(coords, **meta), lambda convert: convert(read("x"))))

        return mapped

    def forward(self, context: Context, *values: ArrayLike) -> Tensor:
        """v on a `context` such as `comparison.context()`, at the given `values` or else the held ones."""
        context = Context(self.through_coords(context.read), len(context))
        value_of = dict(zip(self.params, map(_wide, self.or_held(values)), strict=True))
        factors = [_wide(on_copies(fn, context, *(value_of[p] for p in params))) for fn, params in self.factors()]
        result = reduce(torch.mul, factors)
        return result.expand(len(context)) if result.ndim == 0 else result

    def _arguments(self) -> list[str]:
        return [p.name for p in self.params]

    def __repr__(self) -> str:
        on = " on " + ", ".join(target.label or "a data set" for target in self.targets) if self.targets else ""
        return f"{self.name}({', '.join(self._arguments())}){on}"


def _wide(value: object) -> Tensor:
    return widest(value) if isinstance(value, Tensor) else as_tensor(value)


def require_symmetric(matrix: np.ndarray, owner: str) -> None:
    sd = np.sqrt(np.abs(np.diag(matrix)))
    if (np.abs(matrix - matrix.T) > 1e-6 * np.outer(sd, sd)).any():
        raise InputError(
            f"The matrix of {owner} is not symmetric. Give the whole covariance, not a triangle or a factor."
        )
