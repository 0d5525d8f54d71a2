"""Bounds on expressions over ranges of their variables, and whether they can hide a narrow feature there.

Sampling a function cannot show that it has no pulse between the samples. Bounds can. A pulse is made by some
nonlinear operation whose argument sweeps quickly through the range in which that operation does anything. So a range
is `rough` if that happens to any operation in it. Bounds that are too wide by some factor cost only that factor.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torchcal.sequential.expressions import (
    INFINITY,
    ONE,
    ZERO,
    Expr,
    any_of,
    apply,
    depending,
    floor,
    log,
    maximum,
    minimum,
    ordered,
    substitute,
    where,
)


class Bounds(NamedTuple):
    low: Expr
    high: Expr

    @classmethod
    def around(cls, *values: Expr) -> "Bounds":
        distinct = dict.fromkeys(values)
        return cls(minimum(*distinct), maximum(*distinct))

    def has_zero(self) -> Expr:
        return (self.low < 0) & (self.high > 0)

    def size(self) -> "Bounds":
        """Those of the absolute value."""
        return Bounds(maximum(self.low, -self.high, 0), maximum(self.high, -self.low))

    def sweeps(self, distance: float, limit: float = math.inf) -> Expr:
        """Whether more than `distance` of the range lies within ±limit."""
        return minimum(self.high, limit) - maximum(self.low, -limit) > distance


def bounds(roots: Sequence[Expr], given: Mapping[Expr, Bounds]) -> dict[Expr, Bounds]:
    """Those of each part that varies with the `given` ones. A condition counts as constant."""
    found = dict(given)
    for x in ordered(roots, given):
        if any(arg in found for arg in x.args) and (rule := _RULES.get(x.op)):
            found[x] = rule(x, *(found.get(arg, Bounds(arg, arg)) for arg in x.args))
    return found


def is_rough(found: Mapping[Expr, Bounds]) -> Expr:
    tests = []
    for x in found:
        args = [found.get(arg, Bounds(arg, arg)) for arg in x.args]
        if x.op == "pow":
            tests.append(_exponent(*args).sweeps(*_SWEEPS["exp"]))
        elif x.op == "div" and x.args[1] in found:
            size = args[1].size()
            tests.append((size.high > _WIDEST_DIVISOR_RATIO * size.low) & (size.low < _NEGLIGIBLE_DIVISOR))
        else:
            tests.append(_sweeps(x, found))
    return any_of(tests)


def is_rough_between(roots: Sequence[Expr], ends: Mapping[Expr, tuple[Expr, Expr]], state: Sequence[Expr]) -> Expr:
    """The same of the parts that contain a `state`, as each variable goes straight from one of its `ends` to the other.

    A state may change by decades in one step, so a divisor or a base is rough only if it dips between the ends.
    """
    moving = depending(roots, ends)
    linear = set(ends)
    for x in ordered(roots):
        varying = [arg for arg in x.args if arg in moving]
        is_scaled = len(varying) == 1 and (x.op == "mul" or (x.op == "div" and x.args[0] in moving))
        if varying and linear.issuperset(varying) and (is_scaled or x.op in ("add", "sub", "neg")):
            linear.add(x)
    parts = [x for x in ordered(roots) if x in moving]
    first, last = (
        dict(zip(parts, substitute(parts, {x: pair[i] for x, pair in ends.items()}), strict=True)) for i in (0, 1)
    )
    found = bounds(roots, {x: Bounds.around(first[x], last[x]) for x in parts if x in linear})
    with_state = depending(roots, state)
    turning = depending(
        roots, [x for x in parts if x.op in ("abs", "cos", "sin") or (x.op == "mul" and x.args[0] is x.args[1])]
    )
    tests = []
    for x in parts:
        if x in found and x in with_state:
            tests.append(_sweeps(x, found))
            if x.op in ("div", "pow") and (base := x.args[x.op == "div"]) in turning and base in found:
                tests.append(_DEEPEST_DIP * found[base].size().low < minimum(abs(first[base]), abs(last[base])))
    return any_of(tests)


def _sweeps(x: Expr, found: Mapping[Expr, Bounds]) -> Expr:
    if x.op in _SWEEPS:
        return found[x.args[0]].sweeps(*_SWEEPS[x.op])
    return found[x].sweeps(0.5) if x.op == "atan2" else ZERO


# How far an argument may move in one step, and the size beyond which the operation is flat to all digits.
_SWEEPS = {
    **dict.fromkeys(("exp", "expm1"), (3.0, 40.0)),
    **dict.fromkeys(("sin", "cos"), (2.0, math.inf)),
    **dict.fromkeys(("erf", "erfc"), (1.5, 6.0)),
    "tanh": (1.5, 20.0),
}
_WIDEST_DIVISOR_RATIO = 10.0
_DEEPEST_DIP = 4.0
_NEGLIGIBLE_DIVISOR = 1e30


def _monotone(x: Expr, a: Bounds) -> Bounds:
    return Bounds(apply(x.op, a.low), apply(x.op, a.high))


def _product(a: Bounds, b: Bounds) -> Bounds:
    return Bounds.around(*(p * q for p in a for q in b))


def _mul(x: Expr, a: Bounds, b: Bounds) -> Bounds:
    if x.args[0] is x.args[1]:
        return Bounds(*(end * end for end in a.size()))
    return _product(a, b)


def _div(x: Expr, a: Bounds, b: Bounds) -> Bounds:
    quotient = Bounds.around(*(p / q for p in a for q in b))
    if b.low is b.high:
        return quotient
    return Bounds(where(b.has_zero(), -INFINITY, quotient.low), where(b.has_zero(), INFINITY, quotient.high))


def _exponent(base: Bounds, power: Bounds) -> Bounds:
    return _product(Bounds(*map(log, base.size())), power)


def _pow(x: Expr, base: Bounds, power: Bounds) -> Bounds:
    """A base of both signs has a whole power, which is extreme at the ends or at zero."""
    nearest_zero = where(base.has_zero(), ZERO, base.low)
    return Bounds.around(*(p**q for p in (*base, nearest_zero) for q in power))


def _wave(x: Expr, a: Bounds) -> Bounds:
    def passes(phase: float) -> Expr:
        return floor((a.low - phase) / math.tau) < floor((a.high - phase) / math.tau)

    peak = math.pi / 2 if x.op == "sin" else 0
    ends = Bounds.around(*_monotone(x, a))
    return Bounds(where(passes(peak + math.pi), -ONE, ends.low), where(passes(peak), ONE, ends.high))


_RULES: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys(("exp", "expm1", "tanh", "erf", "detach"), _monotone),
    # The bounds of a positive argument may reach below zero.
    **dict.fromkeys(("sqrt", "log"), lambda x, a: _monotone(x, Bounds(maximum(a.low, 0), a.high))),
    **dict.fromkeys(("sin", "cos"), _wave),
    **dict.fromkeys(("mul", "product"), _mul),
    **dict.fromkeys(("min", "max"), lambda x, a, b: Bounds(apply(x.op, a.low, b.low), apply(x.op, a.high, b.high))),
    "log1p": lambda x, a: _monotone(x, Bounds(maximum(a.low, -1), a.high)),
    "erfc": lambda x, a: Bounds(*reversed(_monotone(x, a))),
    "add": lambda x, a, b: Bounds(a.low + b.low, a.high + b.high),
    "sub": lambda x, a, b: Bounds(a.low - b.high, a.high - b.low),
    "neg": lambda x, a: Bounds(-a.high, -a.low),
    "abs": lambda x, a: a.size(),
    "div": _div,
    "pow": _pow,
    "where": lambda x, _, a, b: Bounds(where(x.args[0], a.low, b.low), where(x.args[0], a.high, b.high)),
    "atan2": lambda x, a, b: Bounds.around(*(apply("atan2", p, q) for p in a for q in b)),
}
