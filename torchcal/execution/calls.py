"""Compiles many calls fn(context, *values) into a few batched ones."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.func import vmap

from torchcal.arrays import Converter, UserData, as_tensor, call_on_data, hold
from torchcal.copies import copied, on_copies
from torchcal.errors import InputError, brief
from torchcal.execution.blackbox import watching_for_black_boxes
from torchcal.execution.compiled import CallFunction, Compiled, is_broadcasting
from torchcal.execution.context import Context, Reader
from torchcal.execution.repeatable import require_repeated
from torchcal.linalg import Select
from torchcal.linalg.indexing import joined
from torchcal.parameters import Gather, Layout, Parameter
from torchcal.rows import allowing_writes, loop_advice, over_rows, overwrites_its_past, require_whole_gradient

Varying = Mapping[str, Tensor]  # the entries of a context that vary with θ, such as `ym`, each (rows, points)

_ON_DEVICES = "A tensor that the function makes or closes over does not move with the problem. Write c.to(x) for it."
_ON_WRITING = (
    "Write it for one parameter point in torch: torch.exp for np.exp or math.exp, torch.stack for torch.tensor([...]), "
    "and constants and networks in float64 on the CPU, with c.to(x) for a constant c if the problem moves. Wrap code "
    "that takes leading dimensions itself in tc.batched, and NumPy code in tc.BlackBox."
)


@contextmanager
def failure(label: str) -> Iterator[None]:
    """Turns whatever a user's callable raises into an error that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        advice = _ON_DEVICES if "Expected all tensors" in str(error) else _ON_WRITING
        raise InputError(
            f"{label[0].upper()}{label[1:]} failed with {type(error).__name__}: {error}\n{advice}"
        ) from error


class Setup(NamedTuple):
    layout: Layout
    probes: Tensor  # rows of θ across the prior, the median first


@dataclass
class Call:
    fn: Callable[..., ArrayLike]  # (context, *values) -> (n,), or (n, n) for a matrix
    params: Sequence[Parameter]
    points: np.ndarray  # where its n points lie in those entries of the context that depend on θ
    label: str
    data: Reader = dict[str, UserData]().__getitem__  # the entries that do not
    matrix: bool = False
    pointwise: bool = False  # whether calls with the same parameters may be joined end to end

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.points),) * (2 if self.matrix else 1)


class Concatenation(Compiled):
    """Joins parts that each return (rows or 1, entries) for some members, into the order of all members."""

    def __init__(self, parts: Sequence[tuple[nn.Module, Sequence[int]]], sizes: Sequence[int]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(part for part, _ in parts)
        starts = np.cumsum([0, *sizes])
        order = joined([np.arange(starts[i], starts[i + 1]) for _, members in parts for i in members])
        self.restore = Select(np.argsort(order, kind="stable"), len(order))

    def forward(self, theta: Tensor, *more: Varying) -> Tensor:
        outputs = [part(theta, *more) for part in self.parts]
        if len(outputs) <= 1:
            return self.restore(outputs[0]) if outputs else theta.new_zeros(1, 0)
        rows = max(map(len, outputs))
        return self.restore(torch.cat([output.expand(rows, -1) for output in outputs], 1))


class Calls(Concatenation):
    """forward(θ, rows) gives every call's result, flat and in order; one row only if all are constant.

    `rows` holds the context's entries that depend on θ, each (rows, points). Those given here are at the probes.
    """

    def __init__(self, calls: Sequence[Call], setup: Setup, rows: Varying | None = None) -> None:
        theta = setup.probes[:2]
        rows = {name: value[:2] for name, value in (rows or {}).items()}
        constants: dict[int, Tensor] = {}
        alike: dict[Hashable, list[int]] = defaultdict(list)
        reads: dict[int, dict[str, UserData]] = {}
        unmapped: dict[int, Exception] = {}  # what vmap raised, for the calls that need a loop
        opaque: set[int] = set()  # those that call a black box
        for i, call in enumerate(calls):
            with failure(call.label):
                if (value := _constant(call, rows)) is not None:
                    constants[i] = value.reshape(1, -1)
                    continue
                with watching_for_black_boxes() as black_boxes:
                    try:
                        result, reads[i] = _probe(call, setup.layout, theta, rows, looped=False)
                    except InputError:
                        raise
                    except Exception as error:
                        unmapped[i] = error
                        result, reads[i] = _probe_loop(call, setup, rows, black_boxes)
                if black_boxes:
                    opaque.add(i)
                members = alike[i if i in unmapped else _likeness(call, reads[i])]
                members.append(i)
                # A black box may be a simulation with noise of its own.
                if len(members) == 1 and (not black_boxes or any(map(_is_object, reads[i].values()))):
                    require_repeated(result, _probe(call, setup.layout, theta, rows, i in unmapped)[0], call.label)

        def group(members: list[int]) -> nn.Module:
            module = _Group([calls[i] for i in members], [reads[i] for i in members], setup.layout, rows)
            module.is_looped = members[0] in unmapped
            module(theta, rows)
            if not (module.is_looped or module.broadcasts or members[0] in opaque):
                module.overwrites = overwrites_its_past(lambda leaves: module(leaves, rows), theta)
            return module

        parts: list[tuple[nn.Module, Sequence[int]]] = []
        fallbacks = []
        for members in alike.values():
            try:
                parts.append((group(members), members))
            except Exception as error:  # it treats its data in a way that vmap cannot follow, such as through NumPy
                parts.extend((group([i]), [i]) for i in members)
                fallbacks.append(f"{calls[members[0]].label} and those like it are called one by one: {brief(error)}")
        count = len(parts)
        if constants:
            parts.append((_Constant(torch.cat(list(constants.values()), 1)), list(constants)))
        super().__init__(parts, [int(np.prod(call.shape)) for call in calls])
        self.call_count = count
        self.fallbacks = fallbacks
        by_function = {id(calls[i].fn): loop_advice(calls[i].label, error) for i, error in reversed(unmapped.items())}
        self.loop_advice = list(by_function.values())[::-1]
        self.varying = sorted(reads)
        self.reads = {name for entries in reads.values() for name in entries}


class _NeedsRows(BaseException):
    """Stops a call that turns out to depend on θ. It is no error, so no `except Exception` may catch it."""


def _constant(call: Call, rows: Varying) -> Tensor | None:
    """The result of a call that depends on the data alone."""
    if call.params or (isinstance(call.fn, nn.Module) and any(True for _ in call.fn.parameters())):
        return None

    def context(convert: Converter) -> Context:
        def read(name: str) -> UserData:
            if name in rows:
                raise _NeedsRows
            return convert(call.data(name))

        return Context(read, len(call.points))

    try:
        return _shaped(as_tensor(call_on_data(call.fn, context)), call.shape, call.label)
    except _NeedsRows:
        return None


def _probe(
    call: Call, layout: Layout, theta: Tensor, rows: Varying, looped: bool
) -> tuple[Tensor, dict[str, UserData]]:
    """Tries the call. Returns its result and the entries that it reads, with None for those of `rows`."""
    reads: dict[str, UserData] = {}

    def one(row: Varying, *values: Tensor) -> Tensor:
        def read(name: str) -> UserData:
            if name not in reads:
                reads[name] = None if name in row else call.data(name)
            return row[name] if name in row else reads[name]

        return _shaped(on_copies(call.fn, Context(read, len(call.points)), *values), call.shape, call.label)

    own = {name: value[:, call.points] for name, value in rows.items()}
    return _over_rows(one, theta, own, Gather(layout, [call.params])(theta), call.shape, looped), reads


def _probe_loop(call: Call, setup: Setup, rows: Varying, black_boxes: Sized) -> tuple[Tensor, dict[str, UserData]]:
    """A branch may read entries that another does not, and a loop may lose a gradient, so this looks further."""
    probes = setup.probes
    columns = torch.as_tensor(setup.layout.columns(call.params))
    everywhere = {name: value[:1].expand(len(probes), -1) for name, value in rows.items()}
    with torch.enable_grad():
        _probe(call, setup.layout, probes.clone().requires_grad_()[:2], rows, looped=True)

    def total(points: Tensor) -> Tensor:
        """Of the call's own columns, and a last one that scales the predictions."""
        theta = probes[:1].repeat(len(points), 1).index_copy(1, columns, points[:, :-1])
        scaled = {name: value[:1] * points[:, -1:] for name, value in rows.items()}
        result = _probe(call, setup.layout, theta, scaled, looped=True)[0].flatten(1)
        return result @ torch.linspace(1, 2, result.shape[1]).to(result)

    result, reads = _probe(call, setup.layout, probes[:2], rows, looped=True)
    if black_boxes:
        return result, reads
    points = torch.cat([probes[:, columns], torch.ones_like(probes[:, :1])], 1)
    widths = torch.cat([probes[:, columns].std(0), probes.new_ones(1)])
    names = [*(setup.layout.names[column] for column in columns), "the prediction"]
    require_whole_gradient(total, points[1:4], widths, names, call.label)
    return result, _probe(call, setup.layout, probes, everywhere, looped=True)[1] | reads


def _over_rows(
    fn: Callable[..., Tensor], theta: Tensor, row: Varying, values: Sequence[Tensor], shape: Sequence[int], looped: bool
) -> Tensor:
    """fn(row, *values). θ is mapped only to set the number of rows, for a function that has no parameters."""

    def flat(_: Tensor, *arguments: Tensor) -> Tensor:
        return fn(dict(zip(row, arguments, strict=False)), *arguments[len(row) :])

    return over_rows(flat, [theta, *row.values(), *values], shape, looped)


def _is_object(entry: UserData) -> bool:
    """Whether a function is handed the entry itself, and could change it."""
    return hasattr(entry, "__dict__") and copied(entry) is entry


def _shaped(result: object, shape: tuple[int, ...], label: str) -> Tensor:
    result = result if isinstance(result, Tensor) else as_tensor(result)
    if result.is_complex():
        raise InputError(f"Complex values came from {label}. Return real ones, such as .real or .abs().")
    if result.shape == shape:
        return result
    if result.ndim == 0 and len(shape) == 1:
        return result.expand(shape)
    raise InputError(f"Expected shape {shape} from {label}, one entry for each point, but got {tuple(result.shape)}.")


def _likeness(call: Call, reads: Mapping[str, UserData]) -> Hashable:
    """Equal for calls that can be made as one."""

    def key(value: object) -> Hashable:
        return (type(value), value) if isinstance(value, Hashable) else id(value)

    # Only tensors can be joined end to end, and only if every parameter is a scalar can it vary by point.
    joinable = all(value is None or isinstance(value, Tensor) for value in reads.values())
    if joinable and _broadcasts(call):
        extent: Hashable = "any"
    else:
        extent = tuple(map(id, call.params)) if joinable and call.pointwise else len(call.points)
    skip = 0 if isinstance(extent, int) else 1
    entries = tuple((name, v.shape[skip:] if isinstance(v, Tensor) else key(v)) for name, v in reads.items())
    function = call.fn.likeness() if isinstance(call.fn, CallFunction) else key(call.fn)
    return function, extent, tuple(p.shape for p in call.params), entries


def _broadcasts(call: Call) -> bool:
    return is_broadcasting(call.fn) and not any(p.shape for p in call.params)


def _owned(fn: Callable[..., ArrayLike]) -> Callable[..., ArrayLike]:
    """A module of constants is copied, so that moving one problem moves no other. One with weights stays shared."""
    is_constant = isinstance(fn, nn.Module) and list(fn.buffers()) and not list(fn.parameters())
    return copy.deepcopy(fn) if is_constant else fn


class _Constant(nn.Module):
    value: Tensor

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        hold(self, value=value)

    def forward(self, theta: Tensor, rows: Varying | None = None) -> Tensor:
        return self.value


class _Group(nn.Module):
    """Calls of one function: joined end to end if it is pointwise, and otherwise stacked under a second vmap."""

    owner: Tensor
    is_looped = False
    overwrites = False  # what its gradient needs

    def __init__(self, calls: list[Call], reads: list[dict[str, UserData]], layout: Layout, rows: Varying) -> None:
        super().__init__()
        first = calls[0]
        self.fn = _owned(first.fn)
        self.label = first.label
        self.broadcasts = _broadcasts(first)
        self.gather = Gather(layout, [call.params for call in calls])
        self.stacked = len(calls) > 1 and not self.broadcasts and not (first.pointwise and all(self.gather.shared))
        points = joined([call.points for call in calls])
        self.shape = first.shape if self.stacked or len(calls) == 1 else (len(points),)
        self.dynamic = [name for name in reads[0] if name in rows]
        self.select = Select(points, rows[self.dynamic[0]].shape[1]) if self.dynamic else None
        self.tensors = [name for name, value in reads[0].items() if isinstance(value, Tensor)]
        self.others = {name: v for name, v in reads[0].items() if name not in self.tensors + self.dynamic}
        for i, name in enumerate(self.tensors):
            parts = [entries[name] for entries in reads]
            join = torch.stack if self.stacked else torch.cat
            hold(self, **{f"data{i}": parts[0] if len(parts) == 1 else join(parts)})
        hold(self, owner=np.repeat(np.arange(len(calls)), [len(call.points) for call in calls]))

    def _call(self, entries: Varying, values: Sequence[Tensor]) -> object:
        context = Context({**self.others, **entries}.__getitem__, self.shape[0])
        # Only the library's own functions broadcast, and they write nothing in place.
        return self.fn(context, *values) if self.broadcasts else on_copies(self.fn, context, *values)

    def _member(self, data: Varying, row: Varying, *values: Tensor) -> Tensor:
        return _shaped(self._call({**data, **row}, values), self.shape, self.label)

    def forward(self, theta: Tensor, rows: Varying | None = None) -> Tensor:
        data = {name: getattr(self, f"data{i}") for i, name in enumerate(self.tensors)}
        row = {name: self.select(rows[name]) for name in self.dynamic}  # type: ignore[misc, index]
        values = self.gather(theta)
        if self.broadcasts:
            values = [v[:, None] if v.ndim == 1 else v.index_select(1, self.owner) for v in values]
            return cast(Tensor, self._call(data | row, values)).expand(len(theta), self.shape[0])
        if not values and not row:  # a network of the data alone gives every row the same
            theta = theta[:1]
        fn: Callable[..., Tensor] = self._member
        if self.stacked:
            data["member"] = self.owner[:: self.shape[0]]  # so that there is something to map over
            row = {name: value.unflatten(1, (-1, self.shape[0])) for name, value in row.items()}
            fn = vmap(fn, in_dims=(0, 0, *(None if shared else 0 for shared in self.gather.shared)))
        shape = (len(self.owner) // self.shape[0], *self.shape) if self.stacked else self.shape
        with allowing_writes() if self.overwrites else nullcontext():
            return _over_rows(partial(fn, data), theta, row, values, shape, self.is_looped).flatten(1).to(theta.dtype)
