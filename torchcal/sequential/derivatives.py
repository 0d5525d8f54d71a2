"""Forward and reverse derivatives of expressions, as expressions."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from torchcal.sequential.expressions import (
    MINUS_ONE,
    ONE,
    ZERO,
    Expr,
    apply,
    equal,
    exp,
    log,
    ordered,
    product,
    where,
)


def _share(a: Expr, b: Expr) -> Expr:
    """How much of min(a, b) is a. A tie is split, as torch does."""
    return where(equal(a, b), 0.5, a < b)


_ERF_SLOPE = 2 / math.sqrt(math.pi)
# From an expression and its arguments to its derivative in each. An operation that is not here has none.
_PARTIALS: dict[str, Callable[..., Sequence[Expr]]] = {
    "add": lambda x, a, b: (ONE, ONE),
    "sub": lambda x, a, b: (ONE, MINUS_ONE),
    "neg": lambda x, a: (MINUS_ONE,),
    "mul": lambda x, a, b: (b, a),
    "product": lambda x, a, b: (b, a),
    "div": lambda x, a, b: (1 / b, -(x * (1 / b))),
    "abs": lambda x, a: ((a > 0) - (a < 0),),
    "min": lambda x, a, b: (_share(a, b), 1 - _share(a, b)),
    "max": lambda x, a, b: (1 - _share(a, b), _share(a, b)),
    "where": lambda x, condition, a, b: (ZERO, condition, ~condition),
    "sqrt": lambda x, a: (0.5 / x,),
    "exp": lambda x, a: (x,),
    "expm1": lambda x, a: (x + 1,),
    "log": lambda x, a: (1 / a,),
    "log1p": lambda x, a: (1 / (1 + a),),
    "pow": lambda x, a, b: (product(b, a ** (b - 1)), product(x, log(a))),
    "sin": lambda x, a: (apply("cos", a),),
    "cos": lambda x, a: (-apply("sin", a),),
    "tanh": lambda x, a: (1 - x * x,),
    "erf": lambda x, a: (_ERF_SLOPE * exp(-(a * a)),),
    "erfc": lambda x, a: (-_ERF_SLOPE * exp(-(a * a)),),
    "atan2": lambda x, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
}


def smooth_args(x: Expr) -> tuple[Expr, ...]:
    """The arguments through which a derivative passes."""
    if x.op == "where":
        return x.args[1:]
    return x.args if x.op in _PARTIALS else ()


def varying(roots: Iterable[Expr], seeds: Iterable[Expr]) -> set[Expr]:
    """The seeds, and the parts of the roots that have a derivative in them."""
    found = set(seeds)
    for x in ordered(roots):
        if not found.isdisjoint(smooth_args(x)):
            found.add(x)
    return found


def tangents(roots: Sequence[Expr], seeds: Mapping[Expr, Expr]) -> list[Expr]:
    """The derivative of each root, given those of some of their parts."""
    found = dict(seeds)
    for x in ordered(roots, seeds):
        if not any(arg in found for arg in smooth_args(x)):
            continue
        given = [found.get(arg, ZERO) for arg in x.args]
        if x.op == "where":
            found[x] = where(x.args[0], *given[1:])
            continue
        tangent = ZERO
        for partial, change in zip(_PARTIALS[x.op](x, *x.args), given, strict=True):
            tangent += product(partial, change)
        found[x] = tangent
    return [found.get(root, ZERO) for root in roots]


def cotangents(weighted: Sequence[tuple[Expr, Expr]], wanted: Collection[Expr]) -> dict[Expr, Expr]:
    """The derivative of Σ weight × root in each `wanted` part, for pairs (root, weight) with the weights held."""
    roots = [root for root, _ in weighted]
    active = varying(roots, wanted)
    found: dict[Expr, Expr] = {}
    for root, weight in weighted:
        found[root] = found.get(root, ZERO) + weight
    for x in reversed(ordered(roots)):
        if x not in found or x not in active or not smooth_args(x):
            continue
        for arg, partial in zip(x.args, _PARTIALS[x.op](x, *x.args), strict=True):
            if arg in active:
                found[arg] = found.get(arg, ZERO) + product(partial, found[x])
    return {x: found[x] for x in wanted if x in found}
