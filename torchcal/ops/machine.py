"""An interpreter of flat lists of scalar instructions, which runs one program on each of many rows.

An instruction is five integers: an operation, a target and the registers a, b and c. Every number is a float64, and a
condition is 0 or 1. Most operations put the function of their name into the target register. The others:

    mul_add, mul_sub         c + a b and c − a b
    scale, scale_add         a b and c + a b, where b is a constant, which is read once for all rows
    product, product_add     a b and c + a b, where 0 times anything is 0, even times NaN
    where                    b if a, else c
    lookup                   entry a of the tables
    search                   how many of the c increasing entries from b of the tables are at most a
    read                     entry a of the row's part of the stream with the number b
    write, accumulate        if c, stores b at, or adds it to, entry a of the stream with the number `target`
    linear                   the sum of b terms from entry a of the tables, each a factor and a register's number
    load                     like read, but a is the place itself, and no register
    store                    puts a at the place b of the stream with the number `target`
    push, pop                move a onto the row's tape, and its last entry into the target
    jump_if_any, _if_none    go on at the instruction `target`, by the condition a in all the rows that run together

Which rows run together is not defined. So a program's loops and branches must do nothing to a row whose own condition
is false; its answer then depends on neither the other rows nor the number of threads.
"""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from torchcal.devices import Pace, pace
from torchcal.ops import backend
from torchcal.ops.trial import Kernel, Normal

OPERATIONS = (
    *("copy", "add", "sub", "mul", "div", "mul_add", "mul_sub", "scale", "scale_add", "product", "product_add"),
    *("neg", "abs", "min", "max", "less", "less_equal", "equal", "where", "floor", "sqrt", "exp", "log", "log1p"),
    *("expm1", "pow", "sin", "cos", "tanh", "erf", "erfc", "atan2", "lookup", "search", "read", "write", "accumulate"),
    *("push", "pop", "jump_if_any", "jump_if_none", "halt", "linear", "load", "store", "lgamma", "digamma"),
)
OPCODES = {name: number for number, name in enumerate(OPERATIONS)}
LONGEST_PRODUCT = 8  # the highest power that is quicker multiplied out than by `pow`
Number = TypeVar("Number", bound=int)

_STREAM_COUNT = 9
_SCRATCH_NUMBERS = 2**26
_FIRST_TAPE_LENGTH = 4096
_TAPE_GROWTH = 4
_UNSEEN_TAPE_GROWTH = 64  # for the second try of a host that may not wait, which has no third
_SECOND_SCRATCH_NUMBERS = 2**24  # few rows need that try, and a graph keeps its memory for good


@dataclass
class Code:
    """An assembled program. Native code trusts its registers, jumps and use of the tape.

    A row that outgrows its tape starts again, so no `accumulate` may come before the last `push`.
    """

    instructions: Tensor  # (count, 5), int32
    constants: Tensor  # the values of the first registers. The rest start at zero
    tables: Tensor
    register_count: int
    has_tape: bool
    tape_length: int = 0  # on CUDA, where a tape cannot grow: the longest that was needed so far
    copies: dict[torch.device, list[Tensor]] = field(default_factory=dict)

    def on(self, device: torch.device) -> list[Tensor]:
        if device not in self.copies:
            self.copies[device] = [array.to(device) for array in (self.instructions, self.constants, self.tables)]
        return self.copies[device]


class _Stream(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p)] + [(name, ctypes.c_int64) for name in ("stride", "length", "repeat")]  # type: ignore[misc]


class _Job(ctypes.Structure):
    """Mirrors Job in cuda_ext/machine/interpreter.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("code", "constants", "tables", "chosen", "scratch", "overflowed")),
        *((name, ctypes.c_int64) for name in ("rows", "constant_count", "register_count", "table_length")),
        *((name, ctypes.c_int64) for name in ("threads", "tape_length")),
        ("streams", _Stream * _STREAM_COUNT),
    )


_NO_STREAMS = (_Stream * _STREAM_COUNT)(*[_Stream(repeat=1)] * _STREAM_COUNT)


def run(
    code: Code, sources: Mapping[Number, Tensor], targets: Mapping[Number, Tensor], chosen: Tensor | None = None
) -> None:
    """Runs `code` on every row of the `targets`, or on those that the mask `chosen` marks.

    Streams are given by their numbers, as float64 of shape (rows, length). A source may have fewer rows, each of
    which then serves several in succession.
    """
    rows, device = next((len(target), target.device) for target in targets.values())
    if chosen is not None:
        chosen = _numbered(chosen) if needs_scratch(device) else chosen.nonzero()[:, 0].contiguous()
    if not rows:
        return
    instructions, constants, tables = code.on(device)
    job = _Job(
        code=instructions.data_ptr(),
        constants=constants.data_ptr(),
        tables=tables.data_ptr(),
        chosen=None if chosen is None else chosen.data_ptr(),
        rows=rows if chosen is None else len(chosen),
        constant_count=len(constants),
        register_count=code.register_count,
        table_length=len(tables),
        streams=_NO_STREAMS,
    )
    streams = {number: _with_adjacent_entries(source) for number, source in sources.items()} | dict(targets)
    for number, stream in streams.items():
        count, length = stream.shape
        fits = count == rows and stream.is_contiguous() if number in targets else rows % count == 0
        if not fits or stream.dtype != torch.float64 or stream.device != device:
            raise ValueError(f"Stream {number} is {stream.dtype} {count, length} on {stream.device}, for {rows} rows.")
        job.streams[number] = _Stream(stream.data_ptr(), stream.stride(0), length, rows // count)
    if needs_scratch(device):
        _run_with_scratch(code, job, list(targets.values()))
    else:
        backend.run("machine_run", job, device)


def needs_scratch(device: torch.device) -> bool:
    """The CPU's driver allocates its own memory."""
    return device.type == "cuda"


def _with_adjacent_entries(source: Tensor) -> Tensor:
    source = source.resolve_neg()
    return source if source.stride(1) == 1 else source.contiguous()


def _run_with_scratch(code: Code, job: _Job, targets: list[Tensor]) -> None:
    """Runs the rows that outgrow their tape again with a longer one, until all fit.

    A host that may not wait cannot know when they do. It always tries twice, and a row that still does not fit is NaN.
    Only derivatives have a tape, so the value of that row stands.
    """
    first, second = targets[0].new_zeros(2, job.rows, dtype=torch.bool)  # the rows that overflowed in each try
    if not code.has_tape:
        _launch(code, job, 0, _SCRATCH_NUMBERS, first)
        return

    def again(tape_length: int, room: int) -> None:
        chosen = _numbered(first)
        job.chosen = chosen.data_ptr()
        _launch(code, job, tape_length, room, second)

    code.tape_length = max(code.tape_length, _FIRST_TAPE_LENGTH)
    if pace() is Pace.WAITING:
        _launch(code, job, code.tape_length, _SCRATCH_NUMBERS, first)
        while first.any():
            code.tape_length *= _TAPE_GROWTH
            again(code.tape_length, _SCRATCH_NUMBERS)
            first.copy_(second)
            second.zero_()
        return
    _launch(code, job, _TAPE_GROWTH * code.tape_length, _SCRATCH_NUMBERS, first)
    again(_UNSEEN_TAPE_GROWTH * code.tape_length, _SECOND_SCRATCH_NUMBERS)
    for target in targets:
        target.masked_fill_(second[:, None], torch.nan)


def _numbered(chosen: Tensor) -> Tensor:
    """Each chosen row's number, and −1 for the others. To count them, the host would have to wait."""
    return torch.arange(len(chosen), device=chosen.device).where(chosen, -1)


def _launch(code: Code, job: _Job, tape_length: int, room: int, overflowed: Tensor) -> None:
    """Marks the rows that overflow their tape. As many run at once as `room` numbers of scratch allow."""
    each = code.register_count + tape_length
    job.threads = max(1, min(job.rows, room // each))
    job.tape_length = tape_length
    scratch = overflowed.new_empty(job.threads * each, dtype=torch.float64)
    job.scratch = scratch.data_ptr()
    job.overflowed = overflowed.data_ptr()
    backend.run("machine_run", job, overflowed.device)


_FORMULAS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mul_add": lambda a, b: a * b + a,
    "less": lambda a, b: (a < b).to(a),
    "max": torch.maximum,
    "div": torch.div,
    "pow": torch.pow,
    "atan2": torch.atan2,
    "exp": lambda a, b: a.exp(),
    "log": lambda a, b: a.log(),
    "sin": lambda a, b: a.sin(),
    "erf": lambda a, b: a.erf(),
}


def _exercise(normal: Normal) -> list[Tensor]:
    """Each row reads a and b. It passes each of the `_FORMULAS` through its tape, and writes them side by side."""
    operands = normal(70, 2).double().exp()
    if not KERNEL.serves(operands.device):
        return [formula(*operands.T) for formula in _FORMULAS.values()]
    # The first registers hold their own numbers, which serve as places and as a true condition.
    constants = torch.arange(len(_FORMULAS), dtype=torch.float64)
    a, b, value, taped = range(len(constants), len(constants) + 4)
    source, target = range(2)
    listing = [("read", a, 0, source, 0), ("read", b, 1, source, 0)]
    for place, name in enumerate(_FORMULAS):
        listing += [(name, value, a, b, a), ("push", 0, value, 0, 0), ("pop", taped, 0, 0, 0)]
        listing += [("write", target, place, taped, 1)]
    instructions = [(OPCODES[name], *registers) for name, *registers in [*listing, ("halt", 0, 0, 0, 0)]]
    code = Code(torch.tensor(instructions, dtype=torch.int32), constants, constants, taped + 1, has_tape=True)
    results = operands.new_zeros(len(operands), len(_FORMULAS))
    run(code, {source: operands}, {target: results})
    return list(results.T)


KERNEL = Kernel("machine", _exercise)
