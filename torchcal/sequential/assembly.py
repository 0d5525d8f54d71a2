"""From a program to the instructions of `ops.machine`."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from torchcal.modes import making_constants
from torchcal.ops.machine import OPCODES, Code
from torchcal.sequential.expressions import Expr, as_expr, ordered, rebuilt
from torchcal.sequential.program import Block, Branch, Program, Tape, blocks, needed_for, statements, with_blocks

_FEWEST_REGISTERS = 16  # an instruction's unused operands are register 0, and a read has a stream's number for one
_SCALING = {"mul": "scale", "mul_add": "scale_add"}
# The sum or difference, the product in it, and the product's place, for what one instruction can do.
_FUSED = {
    ("add", "mul", 1): "mul_add",
    ("add", "mul", 0): "mul_add",
    ("sub", "mul", 1): "mul_sub",
    ("add", "product", 1): "product_add",
    ("add", "product", 0): "product_add",
}


class Tables:
    """The arrays in which programs look up, end to end."""

    def __init__(self, first: Sequence[bytes] = ()) -> None:
        self.starts: dict[bytes, int] = {}
        self.length = 0
        for table in first:
            self.start(table)

    def start(self, table: bytes) -> int:
        if table not in self.starts:
            self.starts[table] = self.length
            self.length += len(table) // 8
        return self.starts[table]


def assemble(program: Program, tables: Tables) -> Code:
    program = _pruned(with_blocks(program, lambda block: _plain(block, tables)))
    assembler = _Assembler(program)
    assembler.add(program)
    assembler.emit("halt")
    has_tape = any(isinstance(statement, Tape) for statement in statements(program))
    with making_constants():
        return Code(
            torch.from_numpy(np.array(assembler.instructions, dtype=np.int32)),
            torch.from_numpy(np.array([x.value for x in assembler.constants])),
            torch.from_numpy(np.frombuffer(b"".join(tables.starts)).copy()),
            assembler.register_count,
            has_tape,
        )


def _plain(block: Block, tables: Tables) -> Block:
    """With only what the machine knows."""
    new: dict[Expr, Expr] = {}
    for x in sorted(ordered(block.roots()), key=lambda x: x.serial):
        if x.op == "table":
            new[x] = as_expr(tables.start(x.value))
        else:
            new[x] = new[x.args[0]] if x.op == "detach" else rebuilt(x, [new[arg] for arg in x.args])
    return Block(
        {name: new[value] for name, value in block.assignments.items() if new[value] is not name},
        [w._replace(place=new[w.place], value=new[w.value], condition=new[w.condition]) for w in block.writes],
    )


def _pruned(program: Program) -> Program:
    """Without the assignments that nothing reads."""
    roots = [x for block in blocks(program) for x in Block({}, block.writes).roots()]
    roots += [statement.condition for statement in statements(program) if isinstance(statement, Branch)]
    needed = needed_for(program, roots)
    return with_blocks(program, lambda b: Block({n: x for n, x in b.assignments.items() if n in needed}, b.writes))


class _Assembler:
    """The registers are the constants, then the variables and the temporaries in the order of their first use."""

    def __init__(self, program: Program) -> None:
        parts = ordered(x for block in blocks(program) for x in block.roots())
        self.constants = [x for x in parts if x.op == "constant"]
        self.registers = {x: number for number, x in enumerate(self.constants)}
        self.register_count = max(len(self.constants), _FEWEST_REGISTERS)
        self.spare: list[int] = []
        self.instructions: list[list[int]] = []

    def emit(self, operation: str, *operands: int) -> None:
        self.instructions.append([OPCODES[operation], *operands, *[0] * (4 - len(operands))])

    def new_register(self) -> int:
        self.register_count += 1
        return self.register_count - 1

    def register(self, x: Expr) -> int:
        """That of a constant or a variable."""
        if x not in self.registers:
            self.registers[x] = self.new_register()
        return self.registers[x]

    def add(self, program: Program) -> None:
        for statement in program:
            if isinstance(statement, Block):
                self.add_block(statement)
            elif isinstance(statement, Branch):
                self.add_branch(statement)
            elif statement.restores:
                for name in reversed(statement.names):
                    self.emit("pop", self.register(name))
            else:
                for name in statement.names:
                    self.emit("push", 0, self.register(name))

    def add_branch(self, branch: Branch) -> None:
        condition = self.register(branch.condition)
        self.emit("jump_if_none", 0, condition)
        start = len(self.instructions)
        self.add(branch.body)
        if branch.repeats:
            self.emit("jump_if_any", start, condition)
        self.instructions[start - 1][1] = len(self.instructions)

    def add_block(self, block: Block) -> None:
        steps = _steps(block)
        uses = Counter([*block.roots(), *(arg for _, args in steps.values() for arg in args)])
        destined = {value: name for name, value in block.assignments.items()}
        held: dict[Expr, int] = {}
        temporaries: dict[Expr, int] = {}

        def register(x: Expr) -> int:
            return held[x] if x in held else self.register(x)

        def hold_in_temporary(x: Expr) -> None:
            held[x] = temporaries[x] = self.spare.pop() if self.spare else self.new_register()

        for x, (operation, args) in steps.items():
            operands = [register(arg) for arg in args]
            for arg in args:
                uses[arg] -= 1
                if not uses[arg] and arg in temporaries:
                    self.spare.append(temporaries.pop(arg))
            if x in destined and not uses[destined[x]]:  # nothing more reads the variable's old value
                held[x] = self.register(destined[x])
            else:
                hold_in_temporary(x)
            self.emit(operation, held[x], *operands, *([x.value] if operation == "read" else []))
        for write in block.writes:
            operands = [register(x) for x in (write.place, write.value, write.condition)]
            self.emit("accumulate" if write.adds else "write", write.stream, *operands)
        for value in destined:
            if value in block.assignments:  # a variable that is both copied and overwritten
                hold_in_temporary(value)
                self.emit("copy", held[value], self.register(value))
        for name, value in block.assignments.items():
            if register(value) != self.register(name):
                self.emit("copy", self.register(name), register(value))
        self.spare += temporaries.values()


def _steps(block: Block) -> dict[Expr, tuple[str, tuple[Expr, ...]]]:
    """The operation and the operands that compute each part, in the order in which the parts were made.

    That is the order of the formulas, in which few values are held at once.
    """
    parts = sorted((x for x in ordered(block.roots()) if x.args), key=lambda x: x.serial)
    uses = Counter([*block.roots(), *(arg for x in parts for arg in x.args)])
    steps = {}
    for x in parts:
        steps[x] = x.op, x.args
        for place, term in reversed(list(enumerate(x.args))):
            if (fused := _FUSED.get((x.op, term.op, place))) and uses[term] == 1:
                steps[x] = fused, (*term.args, x.args[1 - place])
                del steps[term]
                break
    return {x: _with_constant_factor(*step) for x, step in steps.items()}


def _with_constant_factor(operation: str, args: tuple[Expr, ...]) -> tuple[str, tuple[Expr, ...]]:
    """A stepper has a hundred coefficients, whose registers would fill the processor's fastest cache."""
    if operation in _SCALING:
        a, b, *rest = args
        if a.op == "constant" or b.op == "constant":
            return _SCALING[operation], (b, a, *rest) if a.op == "constant" else args
    return operation, args
