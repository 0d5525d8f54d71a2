"""Programs of assignments, loops and branches, and their forward and reverse derivatives as programs.

Rows run in lockstep, and enter a loop or a branch if any of them meets its condition. So what is inside must leave the
others as they are, which `Block.only_if` arranges.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from torchcal.sequential.derivatives import cotangents, smooth_args, tangents, varying
from torchcal.sequential.expressions import ONE, ZERO, Expr, ordered, read, substitute, variable, where


class Stream(IntEnum):
    """The arrays that a program reads and writes, with a part for each row."""

    FIXED = 0  # what stays the same along the sequence, such as parameters
    SERIES = 1  # what is given along it
    RESULT = 2
    STATUS = 3
    COTANGENT = 4  # of the result
    FIXED_GRADIENT = 5
    SERIES_GRADIENT = 6
    FIXED_DIRECTION = 7
    SERIES_DIRECTION = 8


GRADIENT_OF = {Stream.FIXED: Stream.FIXED_GRADIENT, Stream.SERIES: Stream.SERIES_GRADIENT}
DIRECTION_OF = {Stream.FIXED: Stream.FIXED_DIRECTION, Stream.SERIES: Stream.SERIES_DIRECTION}


class Write(NamedTuple):
    stream: Stream
    place: Expr
    value: Expr
    condition: Expr = ONE
    adds: bool = False


@dataclass
class Block:
    """Assignments to variables, and writes. All of them see the values from before the block. Variables start at 0."""

    assignments: Mapping[Expr, Expr]
    writes: Sequence[Write] = field(default_factory=list)

    def roots(self) -> list[Expr]:
        return [*self.assignments.values(), *(x for w in self.writes for x in (w.place, w.value, w.condition))]

    def only_if(self, condition: Expr) -> "Block":
        return Block(
            {name: where(condition, value, name) for name, value in self.assignments.items()},
            [write._replace(condition=condition & write.condition) for write in self.writes],
        )


@dataclass
class Branch:
    """Runs its body if the variable `condition` is not zero: once, or for as long as that holds."""

    condition: Expr
    body: "Program"
    repeats: bool = False


@dataclass
class Tape:
    """Saves variables, or restores them."""

    names: Sequence[Expr]
    restores: bool = False


Program: TypeAlias = Sequence[Block | Branch | Tape]


def loop(condition: Expr, body: Program) -> Branch:
    return Branch(condition, body, repeats=True)


def statements(program: Program) -> Iterator[Block | Branch | Tape]:
    for statement in program:
        yield statement
        if isinstance(statement, Branch):
            yield from statements(statement.body)


def blocks(program: Program) -> list[Block]:
    return [statement for statement in statements(program) if isinstance(statement, Block)]


def with_blocks(program: Program, change: Callable[[Block], Block]) -> Program:
    def changed(statement: Block | Branch | Tape) -> Block | Branch | Tape:
        if isinstance(statement, Branch):
            return replace(statement, body=with_blocks(statement.body, change))
        return change(statement) if isinstance(statement, Block) else statement

    return [changed(statement) for statement in program]


def needed_for(
    program: Program, roots: Sequence[Expr], parts: Callable[[Expr], Sequence[Expr]] = lambda x: x.args
) -> set[Expr]:
    """The roots and, through every assignment to a variable among them, all that they are computed from."""
    definitions: dict[Expr, list[Expr]] = {}
    for block in blocks(program):
        for name, value in block.assignments.items():
            definitions.setdefault(name, []).append(value)
    found = set()
    pending = list(roots)
    while pending:
        if (x := pending.pop()) not in found:
            found.add(x)
            pending += [*parts(x), *definitions.get(x, ())]
    return found


def _active(program: Program, streams: Collection[Stream]) -> list[Expr]:
    """The reads from `streams`, and the variables through which a derivative passes from those to the result."""
    every_block = blocks(program)
    results = [w.value for block in every_block for w in block.writes if w.stream == Stream.RESULT]
    useful = needed_for(program, results, smooth_args)
    pairs = [pair for block in every_block for pair in block.assignments.items() if pair[0] in useful]
    values = [value for _, value in pairs]
    active = dict.fromkeys(x for x in ordered(values + results) if x.op == "read" and x.value in streams)
    while True:
        varies = varying(values, active)
        if not (new := [name for name, value in pairs if value in varies and name not in active]):
            return list(active)
        active |= dict.fromkeys(new)


def with_tangents(
    program: Program, streams: Collection[Stream], direction: Callable[[Expr], Expr], as_result: bool
) -> Program:
    """Carries a derivative along, in which each read from `streams` changes by `direction(read)`.

    It fills in the program's `tangent` expressions. With `as_result`, it is also written in place of the result.
    """
    seeds = {x: direction(x) if x.op == "read" else variable(f"d{x.value}") for x in _active(program, streams)}

    def extended(block: Block) -> Block:
        names = [name for name in block.assignments if name in seeds]
        asked = [x for x in ordered(block.roots()) if x.op == "tangent"]
        written = [write.value for write in block.writes]
        roots = [*(block.assignments[name] for name in names), *(x.args[0] for x in asked), *written]
        tangent = dict(zip(roots, tangents(roots, seeds), strict=True))
        values = substitute(block.assignments.values(), {x: tangent[x.args[0]] for x in asked})
        return Block(
            dict(zip(block.assignments, values, strict=True))
            | {seeds[n]: tangent[block.assignments[n]] for n in names},
            [
                w._replace(value=tangent[w.value]) if as_result and w.stream == Stream.RESULT else w
                for w in block.writes
            ],
        )

    return with_blocks(program, extended)


def with_gradient(program: Program, streams: Collection[Stream], keeps_result: bool) -> Program:
    """Runs the program, and then backwards, which adds the gradient of cotangent · result in each of `streams`."""
    active = _active(program, streams)
    adjoints = {x: variable(f"adjoint of {x.value}") for x in active if x.op == "variable"}
    reverse = {id(block): _reverse_block(block, active, adjoints) for block in blocks(program)}
    needed = set(ordered(x for block in reverse.values() for x in block.roots()))

    def sweeps(part: Program) -> tuple[Program, Program]:
        """The way there saves whatever it overwrites that the way back will read."""
        there: list[Block | Branch | Tape] = []
        back: list[Block | Branch | Tape] = []
        for statement in part:
            if isinstance(statement, Block):
                saved = [name for name in statement.assignments if name in needed]
                writes = [write for write in statement.writes if keeps_result or write.stream != Stream.RESULT]
                there += [Tape(saved), Block(statement.assignments, writes)]
                back[:0] = [Tape(saved, restores=True), reverse[id(statement)]]
            elif isinstance(statement, Branch):
                body_there, body_back = sweeps(statement.body)
                passes = variable("passes")
                counted = replace(statement, body=[*body_there, Block({passes: passes + 1})])
                there += [Block({passes: ZERO}), counted, Tape([passes])]
                back[:0] = [Tape([passes], restores=True), loop(passes, [*body_back, Block({passes: passes - 1})])]
        return there, back

    there, back = sweeps(program)
    return [*there, *back]


def _reverse_block(block: Block, active: Sequence[Expr], adjoints: Mapping[Expr, Expr]) -> Block:
    weighted = [(value, adjoints[name]) for name, value in block.assignments.items() if name in adjoints]
    for write in block.writes:
        if write.stream == Stream.RESULT:
            weighted.append((write.value, where(write.condition, read(Stream.COTANGENT, write.place), 0)))
    # A variable that the block leaves alone keeps its adjoint, and gains from being read.
    used = set(ordered(root for root, _ in weighted))
    weighted += [
        (name, adjoint) for name, adjoint in adjoints.items() if name in used and name not in block.assignments
    ]
    found = cotangents(weighted, active)
    return Block(
        {
            adjoint: found.get(name, ZERO)
            for name, adjoint in adjoints.items()
            if name in used or name in block.assignments
        },
        [Write(GRADIENT_OF[x.value], x.args[0], value, adds=True) for x, value in found.items() if x.op == "read"],
    )
