"""What ATen's operators compute, on arrays of values. Each rule takes the operator's own arguments.

A reduction need not keep dimensions, since its result is given the operator's shape. An operator with no rule is
tried through torch's decomposition of it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchcal.execution.lowered.graph import Operand, Values, apply, broadcast, where
from torchcal.execution.recording import UnrecordableError

Dimensions = int | Sequence[int] | None
Pairing = Callable[[Values, Values], Values]

exp = partial(apply, "exp")
log = partial(apply, "log")
equal = partial(apply, "equal")


def _extreme(name: str, idle: float, a: Operand, b: Operand) -> Values:
    """The lesser or the greater. Most columns have no bound, and so `idle` for b."""
    result, bound = broadcast(a, b)
    result = result.moved(np.array)
    is_open = bound.pairs != idle
    result[is_open] = apply(name, result[is_open], bound[is_open])
    return result


minimum = partial(_extreme, "min", math.inf)
maximum = partial(_extreme, "max", -math.inf)


def _clamp(x: Values, min: Operand | None = None, max: Operand | None = None) -> Values:
    return minimum(maximum(x, -math.inf if min is None else min), math.inf if max is None else max)


def _divide(a: Values, b: Operand, rounding_mode: str | None = None) -> Values:
    if rounding_mode is not None:
        raise UnrecordableError("it rounds a quotient")
    return a / b


def _xlogy(a: Values, b: Values) -> Values:
    a, b = broadcast(a, b)
    return where(_or(a, ~equal(b, b)), a * log(b), 0)


def _or(a: Values, b: Values) -> Values:
    return where(a, 1, b)


def _softplus(x: Values, beta: float = 1, threshold: float = 20) -> Values:
    return where(x * beta > threshold, x, apply("log1p", exp(x * beta)) / beta)


def _softplus_slope(gradient: Values, x: Values, beta: float, threshold: float) -> Values:
    power = exp(x * beta)
    return gradient * where(x * beta > threshold, 1, power / (power + 1))


def _log_sigmoid(x: Values) -> Values:
    return minimum(x, 0) - apply("log1p", exp(-apply("abs", x)))


def _cross_entropy(logit: Values, y: Values, weight: None = None, positive: None = None, reduction: int = 1) -> Values:
    if weight is not None or positive is not None or reduction:
        raise UnrecordableError("it weights or reduces a cross entropy")
    return (1 - y) * logit - _log_sigmoid(logit)


_MACHINE_FUNCTIONS = ("abs", "floor", "sqrt", "exp", "log", "log1p", "expm1", "sin", "cos", "tanh", "erf", "erfc")
ELEMENTWISE: dict[str, Callable[..., Values]] = {
    **{name: partial(apply, name) for name in (*_MACHINE_FUNCTIONS, "atan2", "lgamma", "digamma")},
    **{name: getattr(operator, name) for name in ("neg", "mul", "lt", "le", "gt", "ge")},
    "to_copy": lambda x: x,
    "copy": lambda x, source, non_blocking=False: broadcast(x, source)[1],
    "fill": lambda x, value: broadcast(x, value)[1],
    "zero": lambda x: broadcast(x, 0)[1],
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "pow": lambda a, b: broadcast(a, b)[0] ** b,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: x**-0.5,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "xlogy": _xlogy,
    "atan": lambda x: apply("atan2", x, 1),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "asinh": lambda x: where(x < 0, -1, 1) * apply("log1p", apply("abs", x) + x * x / (1 + (1 + x * x) ** 0.5)),
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "sigmoid_backward": lambda gradient, y: gradient * y * (1 - y),
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "softplus": _softplus,
    "softplus_backward": _softplus_slope,
    "binary_cross_entropy_with_logits": _cross_entropy,
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0) - (x < 0)),
    **dict.fromkeys(("minimum", "clamp_max"), minimum),
    **dict.fromkeys(("maximum", "clamp_min"), maximum),
    "clamp": _clamp,
    "eq": equal,
    "ne": lambda a, b: ~equal(a, b),
    "isnan": lambda x: ~equal(x, x),
    "isinf": lambda x: equal(apply("abs", x), math.inf),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: where(a, b, 0)),
    **dict.fromkeys(("logical_or", "bitwise_or"), _or),
    **dict.fromkeys(("logical_not", "bitwise_not"), operator.invert),
}


def _runs(x: Values, dim: Dimensions) -> Values:
    """With these axes, or all, as one at the end."""
    x = x.moved(np.atleast_1d)
    axes = [dim] if isinstance(dim, int) else list(dim or range(len(x.shape)))
    x = x.moved(np.moveaxis, axes, range(-len(axes), 0))
    return x.moved(np.reshape, (*x.shape[: -len(axes)], math.prod(x.shape[-len(axes) :])))


def _joined(*parts: Values) -> Values:
    return Values(parts[0].graph, np.concatenate([part.pairs for part in parts], -1))


def _reduced(pair: Pairing, x: Values, dim: Dimensions = None, keepdim: bool = False) -> Values:
    x = _runs(x, dim)
    while half := x.shape[-1] // 2:
        x = _joined(pair(x[..., :half], x[..., half : 2 * half]), x[..., 2 * half :])
    return x


def _extreme_along(pick: Pairing, x: Values, dim: int | None = None, keepdim: bool = False) -> tuple[Values, ...]:
    """Along a dimension, the value comes with the first place that has it."""
    best = _reduced(pick, x, dim)
    if dim is None:
        return (best,)
    runs = _runs(x, dim)
    return best, _reduced(minimum, where(equal(runs, best), x.graph.values(np.arange(runs.shape[-1])), math.inf), -1)


def _running(pair: Pairing, x: Values, dim: int) -> Values:
    """Neighbours are paired, so that a long run takes few steps."""
    result = _runs(x, dim).moved(np.array)
    if (length := result.shape[-1]) > 1:
        result[..., 1::2] = _running(pair, pair(result[..., : length - 1 : 2], result[..., 1::2]), -1)
        result[..., 2::2] = pair(result[..., 1 : length - 1 : 2], result[..., 2::2])
    return result.moved(np.moveaxis, -1, dim)


def _mean(x: Values, dim: Dimensions = None, keepdim: bool = False) -> Values:
    runs = _runs(x, dim)
    return runs.sum() / runs.shape[-1]


def _variance(x: Values, dim: Dimensions = None, correction: float | None = None, keepdim: bool = False) -> Values:
    runs = _runs(x, dim)
    squares = (runs - _mean(runs, -1)[..., None]) ** 2
    return squares.sum() / (runs.shape[-1] - (1 if correction is None else correction))


def _logsumexp(x: Values, dim: Dimensions, keepdim: bool = False) -> Values:
    runs = _runs(x, dim)
    largest = _reduced(maximum, runs, -1)
    offset = where(equal(apply("abs", largest), math.inf), 0, largest)
    return log(exp(runs - offset).sum()) + offset[..., 0]


def _transposed(matrices: Values) -> Values:
    return matrices.moved(np.swapaxes, -1, -2)


def _matmul(a: Values, b: Values) -> Values:
    """Entries that are zero add no terms, so a banded basis or a triangle costs what it holds."""
    left, right = broadcast(a[..., :, None, :], _transposed(b)[..., None, :, :])
    *shape, length = left.shape
    counts = (left.pairs != 0) & (right.pairs != 0)
    sums = a.graph.sums(left[counts] * right[counts], np.flatnonzero(counts) // length, math.prod(shape))
    return sums.moved(np.reshape, shape)


def _added_product(x: Values, a: Values, b: Values, beta: float = 1, alpha: float = 1) -> Values:
    product = (_matmul(a, b) if len(b.shape) > 1 else _matmul(a, b[:, None])[:, 0]) * alpha
    return x * beta + product if beta else product


def _cholesky(matrix: Values, upper: bool = False, check_errors: bool = False) -> tuple[Values, Values]:
    """The factor, and whether it failed."""
    matrix = _transposed(matrix) if upper else matrix
    factor = matrix.moved(np.zeros_like)
    for j in range(matrix.shape[-1]):
        column = matrix[..., j:, j] - _matmul(factor[..., j:, :j], factor[..., j, :j, None])[..., 0]
        factor[..., j, j] = column[..., 0] ** 0.5
        factor[..., j + 1 :, j] = column[..., 1:] / factor[..., j, j, None]
    has_failed = _reduced(_or, ~(factor.moved(np.diagonal, 0, -2, -1) > 0), -1)
    return _transposed(factor) if upper else factor, has_failed


def _solve_triangular(matrix: Values, b: Values, upper: bool, left: bool = True, unitriangular: bool = False) -> Values:
    if not left:
        return _transposed(_solve_triangular(_transposed(matrix), _transposed(b), not upper, True, unitriangular))
    if upper:
        return _solve_triangular(matrix[..., ::-1, ::-1], b[..., ::-1, :], False, True, unitriangular)[..., ::-1, :]
    x = broadcast(matrix[..., :1], b)[1].moved(np.array)
    for i in range(matrix.shape[-1]):
        rest = x[..., i, :] - _matmul(matrix[..., i, None, :i], x[..., :i, :])[..., 0, :]
        x[..., i, :] = rest if unitriangular else rest / matrix[..., i, i, None]
    return x


def _places(x: Values) -> Tensor:
    return torch.arange(x.pairs.size).view(x.shape)


def _added_at(x: Values, places: Tensor, terms: Values) -> Values:
    terms = terms.moved(np.broadcast_to, places.shape)
    everywhere = np.concatenate([np.arange(x.pairs.size), places.numpy().ravel()])
    return x.graph.sums(_joined(x.moved(np.ravel), terms.moved(np.ravel)), everywhere, x.pairs.size)


def _index_add(x: Values, dim: int, index: Tensor, source: Values, alpha: float = 1) -> Values:
    return _added_at(x, _places(x).index_select(dim, index), source * alpha)


def _scatter_add(x: Values, dim: int, index: Tensor, source: Values) -> Values:
    return _added_at(x, _places(x).gather(dim, index), source[tuple(map(slice, index.shape))])


def _index_put(x: Values, indices: Sequence[Tensor | None], values: Values, accumulate: bool = False) -> Values:
    places = torch.ops.aten.index(_places(x), indices)
    if accumulate:
        return _added_at(x, places, values)
    result = x.moved(np.ndarray.flatten)
    result[places.numpy()] = values.moved(np.broadcast_to, places.shape)
    return result


def _gather(x: Values, dim: int, index: Values, sparse_grad: bool = False) -> Values:
    """At places that vary, which takes a test of each."""
    x, index = (_runs(values, dim) for values in (x, index))
    is_chosen = equal(index[..., None], x.graph.values(np.arange(x.shape[-1])))
    chosen = where(is_chosen, x[(*map(slice, index.shape[:-1]), None)], 0).sum()
    return chosen.moved(np.moveaxis, -1, dim)


def _scatter(x: Values, dim: int, index: Values, source: Operand) -> Values:
    if index.pairs.size != _runs(x, dim)[..., 0].pairs.size or index.shape[dim] != 1:
        raise UnrecordableError("it writes at several places that vary")
    source = source[tuple(map(slice, index.shape))] if isinstance(source, Values) else source
    return where(equal(index, x.graph.values(np.indices(x.shape)[dim])), source, x)


# As in the derivatives of a maximum and of a running product.
AT_VARYING_PLACES: dict[str, Callable[..., Values]] = {"gather": _gather, "scatter": _scatter}
ON_ARRAYS: dict[str, Callable[..., Values | tuple[Values, ...]]] = {
    "sum": lambda x, dim=None, keepdim=False: _runs(x, dim).sum(),
    "mean": _mean,
    "var": _variance,
    "prod": partial(_reduced, operator.mul),
    "all": partial(_reduced, ELEMENTWISE["logical_and"]),
    "any": partial(_reduced, _or),
    "amax": partial(_reduced, maximum),
    "amin": partial(_reduced, minimum),
    "max": partial(_extreme_along, maximum),
    "min": partial(_extreme_along, minimum),
    "logsumexp": _logsumexp,
    "cumsum": partial(_running, operator.add),
    "cumprod": partial(_running, operator.mul),
    **dict.fromkeys(("mm", "bmm"), _matmul),
    "mv": lambda a, b: _matmul(a, b[:, None]),
    "dot": lambda a, b: _matmul(a[None], b[:, None]),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _added_product),
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "index_add": _index_add,
    "scatter_add": _scatter_add,
    "index_put": _index_put,
    "index_put_impl": lambda x, indices, values, accumulate, unsafe: _index_put(x, indices, values, accumulate),
}
RULES = ELEMENTWISE | ON_ARRAYS
