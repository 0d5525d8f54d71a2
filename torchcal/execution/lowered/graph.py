"""A graph of scalar operations, and arrays of its values with the arithmetic that extends it.

Each value is a constant factor times a node. Node 0 is the number one, so a constant is a value like any other, and
scaling or negating makes no node. The pair is held as the complex number factor + i node. That is no arithmetic: it
lets NumPy and torch index, join and pad arrays of values, and makes an array of numbers stand for itself.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias, Union

import numpy as np

from torchcal.execution.recording import UnrecordableError
from torchcal.ops.machine import LONGEST_PRODUCT

Operand: TypeAlias = Union["Values", float]

LONGEST_SUM = 128  # terms; a longer one is a sum of parts, each of which needs little of the cache
_MOST_TERMS = 3_000_000  # past which setting up takes many seconds, and torch's own kernels do as well


class Nodes(NamedTuple):
    """Consecutive nodes with one operation of `ops.machine`. Their operands, or terms, lie end to end."""

    operation: str
    counts: np.ndarray
    terms: np.ndarray


class Graph:
    """Equal nodes are made once, so what is repeated, or only broadcast, is computed once."""

    def __init__(self) -> None:
        self.size = 1
        self.term_count = 0
        self.batches: list[Nodes] = []
        self.known: dict[str, dict[bytes, int]] = defaultdict(dict)

    def make_room(self, terms: int) -> None:
        if self.term_count + terms > _MOST_TERMS:
            raise UnrecordableError("its arrays are too large")

    def nodes(self, operation: str, counts: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """The number of each of these, of which only the new ones are added."""
        self.make_room(len(terms))
        known = self.known[operation]
        offset = self.size - len(known)
        memory = terms.tobytes()
        edges = (terms.itemsize * np.cumsum(counts)).tolist()
        numbers = np.array([known.setdefault(memory[a:b], len(known) + offset) for a, b in pairwise([0, *edges])], int)
        is_new = numbers > np.maximum.accumulate(np.append(self.size - 1, numbers[:-1]))
        self._append(Nodes(operation, counts[is_new], terms[is_new.repeat(counts)]))
        return numbers

    def _append(self, nodes: Nodes) -> None:
        self.batches.append(nodes)
        self.size += len(nodes.counts)
        self.term_count += len(nodes.terms)

    def inputs(self, shape: Sequence[int]) -> "Values":
        count = int(np.prod(shape))
        self._append(Nodes("load", np.zeros(count, int), np.empty(0, complex)))
        return self.values(1.0, np.arange(self.size - count, self.size).reshape(shape))

    def outputs(self, nodes: np.ndarray) -> None:
        self._append(Nodes("store", np.ones(len(nodes), int), self.values(1.0, nodes).pairs))

    def values(self, factor: np.ndarray | float, node: np.ndarray | int = 0) -> "Values":
        pairs = np.empty(np.broadcast_shapes(np.shape(factor), np.shape(node)), complex)
        pairs.real = factor
        pairs.imag = node
        return Values(self, pairs)

    def sums(self, terms: "Values", places: np.ndarray, count: int) -> "Values":
        """`count` sums, to which each of a vector of `terms` is added at its place."""
        order = np.argsort(key := places * self.size + terms.node, kind="stable")
        firsts = np.flatnonzero(np.diff(key[order], prepend=-1))
        merged = self.values(np.add.reduceat(terms.factor[order], firsts), terms.node[order[firsts]]).pairs
        places = places[order[firsts]][merged != 0]
        merged = merged[merged != 0]

        counts = np.bincount(places, minlength=count)
        if counts.max(initial=0) > LONGEST_SUM:
            is_first = (np.arange(len(places)) - np.searchsorted(places, places)) % LONGEST_SUM == 0
            parts = self.sums(Values(self, merged), is_first.cumsum() - 1, int(is_first.sum()))
            return self.sums(parts, places[is_first], count)
        result = np.zeros(count, complex)
        result[places] = merged  # right for a sum of one term
        is_sum = counts > 1
        result[is_sum] = self.values(1.0, self.nodes("linear", counts[is_sum], merged[is_sum[places]])).pairs
        return Values(self, result)


@dataclass(frozen=True, eq=False)
class Values:
    """An array, which broadcasts. A condition is 0 or 1."""

    graph: Graph
    pairs: np.ndarray

    @property
    def factor(self) -> np.ndarray:
        return self.pairs.real

    @property
    def node(self) -> np.ndarray:
        return self.pairs.imag.astype(int)

    @property
    def is_constant(self) -> np.ndarray:
        return self.pairs.imag == 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pairs.shape

    def moved(self, move: Callable[..., np.ndarray], *args: object) -> "Values":
        """By a function of NumPy's that only rearranges."""
        return Values(self.graph, np.asarray(move(self.pairs, *args)))

    def __getitem__(self, index: Any) -> "Values":  # noqa: ANN401
        return self.moved(np.ndarray.__getitem__, index)

    def __setitem__(self, index: Any, values: "Values") -> None:  # noqa: ANN401
        self.pairs[index] = values.pairs

    def without_factor(self) -> np.ndarray:
        """Nodes that have these very values."""
        node = np.array(self.node)
        scaled = self.pairs[self.factor != 1]
        node[self.factor != 1] = self.graph.nodes("linear", np.ones(len(scaled), int), scaled)
        return node

    def sum(self) -> "Values":
        """Along the last axis."""
        *shape, length = self.shape
        count = int(np.prod(shape))
        return self.graph.sums(self.moved(np.ravel), np.arange(count).repeat(length), count).moved(np.reshape, shape)

    def __add__(self, other: Operand) -> "Values":
        return Values(self.graph, np.stack([x.pairs for x in broadcast(self, other)], -1)).sum()

    def __neg__(self) -> "Values":
        return self.graph.values(-self.factor, self.node)

    def __sub__(self, other: Operand) -> "Values":
        return self + -other

    def __rsub__(self, other: float) -> "Values":
        return -self + other

    def __mul__(self, other: Operand) -> "Values":
        a, b = broadcast(self, other)
        low, node = np.sort([a.node, b.node], 0)[:, None]
        node[low > 0] = _of_nodes(self.graph, "mul", low[low > 0], node[low > 0])
        return self.graph.values(a.factor * b.factor, node[0])

    def __truediv__(self, other: Operand) -> "Values":
        a, b = broadcast(self, other)
        if 2 * len(np.unique(b.node)) <= b.pairs.size:  # a shared divisor is inverted once
            return a * b._inverse()
        return self.graph.values(a.factor / b.factor, _quotients(self.graph, a.node, b.node))

    def __rtruediv__(self, other: float) -> "Values":
        return self._inverse() * other

    def _inverse(self) -> "Values":
        return self.graph.values(1 / self.factor, _quotients(self.graph, 0 * self.node, self.node))

    def __pow__(self, exponent: Operand) -> "Values":
        base, power = broadcast(self, exponent)
        n, *others = np.unique(power.factor)
        if others or not power.is_constant.all() or not (abs(n) == 0.5 or (n % 1 == 0 and abs(n) <= LONGEST_PRODUCT)):
            return apply("pow", base, power)
        if n < 0:
            return 1 / base**-n
        if n < 1:
            return apply("sqrt", base) if n else self.graph.values(np.ones(base.shape))
        return base * base ** (n - 1)

    def __lt__(self, other: Operand) -> "Values":
        return apply("less", self, other)

    def __le__(self, other: Operand) -> "Values":
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Values":
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> "Values":
        return apply("less_equal", other, self)

    def __invert__(self) -> "Values":
        return apply("equal", self, 0)

    __radd__ = __add__
    __rmul__ = __mul__


def broadcast(*operands: Operand) -> list[Values]:
    graph = next(x.graph for x in operands if isinstance(x, Values))
    arrays = np.broadcast_arrays(*(x.pairs if isinstance(x, Values) else complex(x) for x in operands))
    graph.make_room(arrays[0].size)
    return [Values(graph, pairs) for pairs in arrays]


def apply(operation: str, *operands: Operand) -> Values:
    """One of the machine's functions of one to three numbers."""
    arrays = broadcast(*operands)
    graph = arrays[0].graph
    nodes = [(x if isinstance(x, Values) else graph.values(x)).without_factor() for x in operands]
    return graph.values(1.0, _of_nodes(graph, operation, *np.broadcast_arrays(*nodes)))


def where(condition: Values, then: Operand, otherwise: Operand) -> Values:
    test, a, b = broadcast(condition, then, otherwise)
    result = Values(test.graph, np.where(test.factor != 0, a.pairs, b.pairs))
    is_open = ~test.is_constant & (a.pairs != b.pairs)
    result[is_open] = apply("where", test[is_open], a[is_open], b[is_open])
    return result


def _of_nodes(graph: Graph, operation: str, *nodes: np.ndarray) -> np.ndarray:
    terms = graph.values(1.0, np.stack(nodes, -1)).pairs.ravel()
    return graph.nodes(operation, np.full(nodes[0].size, len(nodes)), terms).reshape(nodes[0].shape)


def _quotients(graph: Graph, numerators: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    node = np.array(numerators)
    node[divisors > 0] = _of_nodes(graph, "div", node[divisors > 0], np.asarray(divisors)[divisors > 0])
    return node
