"""From a graph to the instructions of `ops.machine`."""

from collections.abc import Mapping

import numpy as np
import torch

from torchcal.execution.lowered.graph import LONGEST_SUM, Graph
from torchcal.ops.machine import OPCODES, Code

_GATHERING = 8  # terms of a sum that is computed in its own turn, to set them free
_NEVER = np.iinfo(np.int64).max


def assemble(graph: Graph, loaded: Mapping[int, np.ndarray], stored: Mapping[int, np.ndarray]) -> Code:
    """`loaded` and `stored` map the number of a stream to the node at each of its places."""
    for nodes in stored.values():
        graph.outputs(nodes)
    batches = graph.batches
    operations = np.concatenate([[0], *(np.full(len(b.counts), OPCODES[b.operation]) for b in batches)])
    counts = np.concatenate([[0], *(batch.counts for batch in batches)])
    terms = np.concatenate([batch.terms for batch in batches])
    starts = counts.cumsum() - counts

    order = _schedule(graph, starts)
    own_starts = counts[order].cumsum() - counts[order]
    used = terms[np.arange(counts[order].sum()) + (starts[order] - own_starts).repeat(counts[order])]
    operands = used.imag.astype(int)
    is_store = operations == OPCODES["store"]
    registers = _registers(order, counts[order], operands, graph.size)
    used.imag = registers[operands]

    instructions = np.zeros((graph.size, 5), np.int32)
    instructions[:, 0] = operations
    instructions[:, 1] = registers
    for i in range(3):
        has_operand = counts[order] > i
        instructions[order[has_operand], 2 + i] = used.imag[own_starts[has_operand] + i]
    is_linear = operations[order] == OPCODES["linear"]
    lengths = counts[order[is_linear]]
    instructions[order[is_linear], 2:] = np.column_stack([2 * (lengths.cumsum() - lengths), lengths, 0 * lengths])
    for stream, nodes in loaded.items():
        instructions[nodes, 2] = np.arange(len(nodes))
        instructions[nodes, 3] = stream
    instructions[is_store, 1] = np.concatenate([np.full(len(nodes), stream) for stream, nodes in stored.items()])
    instructions[is_store, 3] = np.concatenate([np.arange(len(nodes)) for nodes in stored.values()])
    instructions[0] = [OPCODES["halt"], 0, 0, 0, 0]
    return Code(
        instructions=torch.from_numpy(instructions[np.append(order, 0)]),
        constants=torch.ones(1, dtype=torch.float64),
        tables=torch.from_numpy(used[is_linear.repeat(counts[order])].view(np.float64)),
        register_count=int(registers.max()) + 1,
        has_tape=False,
    )


def _schedule(graph: Graph, starts: np.ndarray) -> np.ndarray:
    """The nodes that the stores need, in an order that keeps few values waiting.

    Long sums and stores keep their turns, in stages of about a hundred terms. Any other node waits for the first stage
    that needs it. So a long chain of elementwise operations runs on one short stretch of its arrays after another.
    """
    stages = np.full(graph.size, _NEVER)
    end = graph.size
    for operation, counts, terms in reversed(graph.batches):
        own = slice(end - len(counts), end)
        end = own.start
        keeps_turn = (operation == "store") | ((counts >= _GATHERING) & (stages[own] < _NEVER))
        stages[own] = np.where(keeps_turn, starts[own] // LONGEST_SUM, stages[own])
        np.minimum.at(stages, terms.imag.astype(int), stages[own].repeat(counts))
    stages[0] = _NEVER  # the number one is a constant of the machine
    return np.argsort(stages, kind="stable")[: np.count_nonzero(stages < _NEVER)]


def _registers(order: np.ndarray, counts: np.ndarray, operands: np.ndarray, size: int) -> np.ndarray:
    """Each node takes the register that was last set free, which is the likeliest to be in the cache."""
    turns = np.arange(len(order))
    last_use = np.zeros(size, int)
    last_use[order] = turns + 1  # a store has no reader
    np.maximum.at(last_use, operands, turns.repeat(counts))
    # A node is taken as itself, and set free as its negative, before the node that last reads it is taken.
    events = np.concatenate([-order, order])[np.argsort(np.concatenate([last_use[order], turns]), kind="stable")]
    registers = [0] * size
    free: list[int] = []
    count = 0
    for node in events.tolist():
        if node < 0:
            free.append(registers[-node])
        else:
            registers[node] = free.pop() if free else (count := count + 1)
    return np.array(registers)
