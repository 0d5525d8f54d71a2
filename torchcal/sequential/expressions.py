"""Scalar expressions, which simplify as they are built. Equal expressions are one object, so nothing is computed twice.

Every value is a float64, and a condition is 0 or 1. The operations are those of `ops.machine`, and:

    constant, table     a number; the place in memory of an array of numbers
    variable            an unknown, or a register that a program assigns
    detach              its argument, with no derivative
    tangent             the derivative of its argument, in a program that carries one along
    opaque              some function of its arguments that could not be lowered
"""

import itertools
import math
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias, Union
from weakref import WeakValueDictionary

import numpy as np

from torchcal.ops.machine import LONGEST_PRODUCT

Operand: TypeAlias = Union["Expr", float]

_EXISTING: WeakValueDictionary[Hashable, "Expr"] = WeakValueDictionary()
_CREATING = threading.Lock()
_SERIALS = itertools.count()
_MOST_TERMS = 100


class Expr:
    """`op` of `args`. `==` is identity; `equal` builds a comparison."""

    __slots__ = ("__weakref__", "args", "op", "serial", "value")

    def __init__(self, op: str, args: tuple["Expr", ...] = (), value: object = None) -> None:
        self.op = op
        self.args = args
        self.value: Any = value  # a number, a table's bytes, a stream's number or a name
        self.serial = next(_SERIALS)

    def __add__(self, other: Operand) -> "Expr":
        return apply("add", self, other)

    def __radd__(self, other: float) -> "Expr":
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> "Expr":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Expr":
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> "Expr":
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> "Expr":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Expr":
        return apply("div", other, self)

    def __pow__(self, other: Operand) -> "Expr":
        return apply("pow", self, other)

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __abs__(self) -> "Expr":
        return apply("abs", self)

    def __lt__(self, other: Operand) -> "Expr":
        return apply("less", self, other)

    def __le__(self, other: Operand) -> "Expr":
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> "Expr":
        return apply("less_equal", other, self)

    def __and__(self, other: "Expr") -> "Expr":
        return self * other

    def __or__(self, other: "Expr") -> "Expr":
        return where(self, 1, other)

    def __invert__(self) -> "Expr":
        return 1 - self

    def __bool__(self) -> bool:
        raise TypeError("An expression has no value to branch on.")

    def __repr__(self) -> str:
        return f"{self.op}#{self.serial}" if self.args else repr(self.value)


def node(op: str, args: tuple[Expr, ...] = (), value: Hashable = None) -> Expr:
    """Exactly this expression, unsimplified."""
    key = op, args, value
    if (found := _EXISTING.get(key)) is None:
        with _CREATING:
            found = _EXISTING.setdefault(key, Expr(op, args, value))
    return found


def as_expr(value: Operand) -> Expr:
    if isinstance(value, Expr):
        return value
    return node("constant", (), float(value) if value == value else math.nan)


ZERO = as_expr(0)
ONE = as_expr(1)
MINUS_ONE = as_expr(-1)
NAN = as_expr(math.nan)
INFINITY = as_expr(math.inf)


def variable(name: str) -> Expr:
    """A new one, whatever its name."""
    return Expr("variable", (), name)


def variables(name: str, count: int) -> list[Expr]:
    return [variable(f"{name}{i}") for i in range(count)]


def read(stream: int, place: Operand) -> Expr:
    return node("read", (as_expr(place),), stream)


def table(numbers: Sequence[float]) -> Expr:
    return node("table", (), np.array(numbers, dtype=np.float64).tobytes())


def apply(op: str, *operands: Operand) -> Expr:
    args = tuple(map(as_expr, operands))
    if op in _ON_NUMBERS and all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return as_expr(float(_ON_NUMBERS[op](*(arg.value for arg in args))))
    simpler = _SIMPLIFIED[op](*args) if op in _SIMPLIFIED else None
    return node(op, args) if simpler is None else simpler


def where(condition: Operand, then: Operand, otherwise: Operand) -> Expr:
    return apply("where", condition, then, otherwise)


def equal(a: Operand, b: Operand) -> Expr:
    return apply("equal", a, b)


def product(a: Operand, b: Operand) -> Expr:
    """a b, but 0 where either is 0. In a derivative, it keeps out the NaNs of a branch that was not taken."""
    return apply("product", a, b)


def detach(x: Expr) -> Expr:
    return apply("detach", x)


def tangent(x: Expr) -> Expr:
    return node("tangent", (x,))


def exp(x: Operand) -> Expr:
    return apply("exp", x)


def log(x: Operand) -> Expr:
    return apply("log", x)


def sqrt(x: Operand) -> Expr:
    return apply("sqrt", x)


def floor(x: Operand) -> Expr:
    return apply("floor", x)


def minimum(*values: Operand) -> Expr:
    return reduce(lambda a, b: apply("min", a, b), map(as_expr, values))


def maximum(*values: Operand) -> Expr:
    return reduce(lambda a, b: apply("max", a, b), map(as_expr, values))


def clamp(x: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def total(terms: Iterable[Expr]) -> Expr:
    return reduce(operator.add, terms, ZERO)


def magnitude(x: Expr) -> Expr:
    """The size of the terms of which x is the sum, to which its rounding error is proportional."""
    terms: list[Expr] = []
    pending = [x]
    while pending and len(terms) < _MOST_TERMS:
        part = pending.pop()
        if part.op in ("add", "sub", "neg"):
            pending += part.args
        else:
            terms.append(part)
    return total(map(abs, [*terms, *pending]))


def any_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(operator.or_, conditions, ZERO)


def _sum(a: Expr, b: Expr) -> Expr | None:
    if a is ZERO or b is ZERO:
        return b if a is ZERO else a
    if b.op == "neg":
        return a - b.args[0]
    return b - a.args[0] if a.op == "neg" else None


def _difference(a: Expr, b: Expr) -> Expr | None:
    if a is ZERO or b is ZERO:
        return -b if a is ZERO else a
    return a + b.args[0] if b.op == "neg" else None


def _multiple(a: Expr, b: Expr) -> Expr | None:
    for factor, other in ((a, b), (b, a)):
        if factor is ZERO or factor is ONE:
            return other if factor is ONE else ZERO
        if factor is MINUS_ONE:
            return -other
    return None


def _guarded_multiple(a: Expr, b: Expr) -> Expr | None:
    return a * b if any(x.op == "constant" and math.isfinite(x.value) for x in (a, b)) else None


def _power(base: Expr, exponent: Expr) -> Expr | None:
    if exponent.op != "constant":
        return None
    n = exponent.value
    if n == 0.5:
        return sqrt(base)
    if not n.is_integer() or abs(n) > LONGEST_PRODUCT:
        return None
    if n <= 0:
        return 1 / base**-n if n else ONE
    return base * base ** (n - 1) if n % 2 else base ** (n / 2) * base ** (n / 2)


def _choice(condition: Expr, then: Expr, otherwise: Expr) -> Expr | None:
    if condition.op == "constant":
        return otherwise if condition is ZERO else then
    return then if then is otherwise else None


_SIMPLIFIED: dict[str, Callable[..., Expr | None]] = {
    "add": _sum,
    "sub": _difference,
    "mul": _multiple,
    "product": _guarded_multiple,
    "div": lambda a, b: a if b is ONE else None,
    "neg": lambda a: a.args[0] if a.op == "neg" else None,
    "pow": _power,
    "where": _choice,
    "detach": lambda a: a if a.op in ("constant", "detach") else None,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": np.divide,
    "neg": operator.neg,
    "abs": abs,
    "min": np.minimum,
    "max": np.maximum,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "pow": np.power,
    **{name: getattr(np, name) for name in ("floor", "sqrt", "exp", "log", "log1p", "expm1", "sin", "cos", "tanh")},
}


def ordered(roots: Iterable[Expr], known: Mapping[Expr, object] | None = None) -> list[Expr]:
    """All that the roots are made of, each after its arguments. What is `known` is neither listed nor entered."""
    order = []
    seen: set[Expr] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        x, is_ready = pending.pop()
        if is_ready:
            order.append(x)
        elif x not in seen and not (known and x in known):
            seen.add(x)
            pending.append((x, True))
            pending.extend([(arg, False) for arg in x.args[::-1] if arg not in seen])
    return order


def depending(roots: Iterable[Expr], on: Iterable[Expr]) -> set[Expr]:
    """`on`, and the parts of the roots that contain any of them."""
    found = set(on)
    for x in ordered(roots):
        if not found.isdisjoint(x.args):
            found.add(x)
    return found


def depends(x: Expr, on: Iterable[Expr]) -> bool:
    return x in depending([x], on)


def rebuilt(x: Expr, args: Sequence[Expr]) -> Expr:
    """The operation of x, on other arguments."""
    if tuple(args) == x.args:
        return x
    return apply(x.op, *args) if x.value is None else node(x.op, tuple(args), x.value)


def substitute(roots: Iterable[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    roots = list(roots)
    new = dict(replacements)
    for x in ordered(roots, replacements):
        new[x] = rebuilt(x, [new[arg] for arg in x.args])
    return [new[root] for root in roots]


def hoist(roots: Sequence[Expr], moving: Iterable[Expr]) -> tuple[list[Expr], dict[Expr, Expr]]:
    """Takes out the largest parts that contain nothing of `moving`, so that they can be computed before a loop.

    Returns the roots with a variable for each such part, and the definitions of those variables.
    """
    inside = depending(roots, moving)
    used = [*roots, *(arg for x in ordered(roots) if x in inside for arg in x.args)]
    names = {x: variable("hoisted") for x in used if x.args and x not in inside}
    return substitute(roots, names), {name: x for x, name in names.items()}
