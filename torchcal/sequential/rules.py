"""What ATen's operators compute, on arrays of expressions. Each rule takes the operator's own arguments.

An operator with no rule is tried through torch's decomposition of it. A rule that gives None declines.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from torchcal.sequential import matrices
from torchcal.sequential.expressions import (
    NAN,
    ONE,
    ZERO,
    Expr,
    Operand,
    apply,
    as_expr,
    equal,
    exp,
    floor,
    log,
    maximum,
    minimum,
    product,
    sqrt,
    table,
    total,
    where,
)
from torchcal.sequential.tracing import Unlowerable

Rule = Callable[..., Any]
Dimensions = int | Sequence[int] | None
_CONDITIONS = {"less", "less_equal", "equal"}
# These say how a result is stored, or may be computed, and not what it is.
_IGNORED = {"dtype", "layout", "device", "pin_memory", "non_blocking", "memory_format", "keepdim", "check_errors"}
_IGNORED |= {"out_int32", "sparse_grad", "half_to_float"}


def each(fn: Callable[..., Expr], *arrays: object) -> np.ndarray:
    """`fn` of the entries, which broadcast."""
    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(fn, len(arrays), 1)(*arrays))


def _truth(x: Expr) -> Expr:
    return x if x.op in _CONDITIONS else ~equal(x, 0)


def _trunc(x: Expr) -> Expr:
    return where(x < 0, -floor(-x), floor(x))


def _round(x: Expr, decimals: int = 0) -> Expr:
    """To even, from a half."""
    x = x * 10.0**decimals
    up = floor(x + 0.5)
    return where(equal(up, x + 0.5), 2 * floor(up / 2), up) / 10.0**decimals


def _divide(a: Expr, b: Operand, rounding_mode: str | None = None) -> Expr:
    return a / b if rounding_mode is None else {"floor": floor, "trunc": _trunc}[rounding_mode](a / b)


def _clamp(x: Expr, min: Operand | None = None, max: Operand | None = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    """Where torch has a switch to x, this has none, and differs by less than e^(−threshold)."""
    return _logaddexp(x * beta, ZERO) / beta


def _logaddexp(a: Expr, b: Expr) -> Expr:
    largest = _offset([a, b])
    return largest + apply("log1p", exp(minimum(a, b) - largest) + apply("expm1", maximum(a, b) - largest))


def _offset(values: Sequence[Expr]) -> Expr:
    """What to take from exponents so that none overflows."""
    largest = apply("detach", maximum(*values))
    return where(equal(abs(largest), math.inf), 0, largest)


def _logsumexp(values: Sequence[Expr]) -> Expr:
    largest = _offset(values)
    return largest + log(total(exp(x - largest) for x in values))


def _lgamma(x: Expr) -> Expr:
    """Stirling's series at x + 10, for x > 0."""
    z = x + 10
    series = ZERO
    for coefficient in (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12):
        series = series / (z * z) + coefficient
    rising = reduce(operator.mul, [(x + k) / z for k in range(10)])
    return where(x < 0, NAN, (x - 0.5) * log(z) - z + math.log(2 * math.pi) / 2 + series / z - log(rising))


def _nan_to_num(x: Expr, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Expr:
    largest = float(np.finfo(float).max)
    finite = where(equal(x, math.inf), largest if posinf is None else posinf, x)
    finite = where(equal(x, -math.inf), -largest if neginf is None else neginf, finite)
    return where(equal(x, x), finite, nan or 0)


_ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in ("neg", "abs", "floor", "sqrt", "exp", "log", "log1p", "expm1", "pow")},
    **{name: partial(apply, name) for name in ("mul", "sin", "cos", "tanh", "erf", "erfc", "atan2")},
    **dict.fromkeys(("to_copy", "lift_fresh_copy"), lambda x: x),
    **dict.fromkeys(("copy", "fill"), lambda _, x: as_expr(x)),
    "zero": lambda _: ZERO,
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "xlogy": lambda a, b: product(a, log(b)),
    "logaddexp": _logaddexp,
    "lgamma": _lgamma,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "softplus": _softplus,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "atan": lambda x: apply("atan2", x, 1),
    "asin": lambda x: apply("atan2", x, sqrt((1 - x) * (1 + x))),
    "acos": lambda x: apply("atan2", sqrt((1 - x) * (1 + x)), x),
    "sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "atanh": lambda x: (apply("log1p", x) - apply("log1p", -x)) / 2,
    "acosh": lambda x: log(x + sqrt((x - 1) * (x + 1))),
    "asinh": lambda x: where(x < 0, -1, 1) * apply("log1p", abs(x) + x * x / (1 + sqrt(1 + x * x))),
    "ceil": lambda x: -floor(-x),
    "trunc": _trunc,
    "round": _round,
    "frac": lambda x: x - _trunc(x),
    "floor_divide": lambda a, b: floor(a / b),
    "remainder": lambda a, b: a - floor(a / b) * b,
    "fmod": lambda a, b: a - _trunc(a / b) * b,
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0) - (x < 0)),
    "heaviside": lambda x, at_zero: where(equal(x, 0), at_zero, x > 0),
    "relu": lambda x: maximum(x, 0),
    "leaky_relu": lambda x, slope=0.01: maximum(x, 0) + slope * minimum(x, 0),
    "elu": lambda x, alpha=1, scale=1, rate=1: scale * (maximum(x, 0) + alpha * apply("expm1", rate * minimum(x, 0))),
    "minimum": minimum,
    "maximum": maximum,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": equal,
    "ne": lambda a, b: ~equal(a, b),
    "isnan": lambda x: ~equal(x, x),
    "isinf": lambda x: equal(abs(x), math.inf),
    "nan_to_num": _nan_to_num,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: ~equal(_truth(a), _truth(b)),
    "logical_not": lambda x: ~_truth(x),
    # Of conditions alone, as `converted` checks.
    "bitwise_and": lambda a, b: a * b,
    "bitwise_or": lambda a, b: where(a, 1, b),
    "bitwise_xor": lambda a, b: ~equal(a, b),
    "bitwise_not": operator.invert,
}


def _reduction(fn: Callable[[list[Expr]], Expr]) -> Callable[..., np.ndarray]:
    def rule(array: np.ndarray, dim: Dimensions = None) -> np.ndarray:
        axes = [dim] if isinstance(dim, int) else list(dim or range(array.ndim))
        array = np.moveaxis(array, axes, range(-len(axes), 0)) if array.ndim else array[None]
        runs = array.reshape(math.prod(array.shape[: array.ndim - len(axes)]), -1)
        return np.array([fn(list(run)) for run in runs])

    return rule


def _extreme(pick: Callable[..., Expr]) -> Rule:
    """Along a dimension, the value comes with the first place that has it."""

    def place(values: list[Expr]) -> Expr:
        best = pick(*values)
        return reduce(lambda later, i: where(equal(values[i], best), i, later), reversed(range(len(values))), ZERO)

    return lambda array, dim=None: (_reduction(lambda values: pick(*values))(array, dim), _reduction(place)(array, dim))


def _norm(array: np.ndarray, ord: float = 2, dim: Dimensions = None) -> np.ndarray | None:
    if ord == math.inf:
        return _reduction(lambda values: maximum(*map(abs, values)))(array, dim)
    if ord <= 0:
        return None
    size = (lambda x: x) if ord == 2 else abs
    return _reduction(lambda values: total(size(x) ** ord for x in values) ** (1 / ord))(array, dim)


def _variance(array: np.ndarray, dim: Dimensions = None, correction: float | None = None) -> np.ndarray:
    def of(values: list[Expr]) -> Expr:
        mean = total(values) / len(values)
        return total((x - mean) ** 2 for x in values) / (len(values) - (1 if correction is None else correction))

    return _reduction(of)(array, dim)


def _log_softmax(array: np.ndarray, dim: int) -> np.ndarray:
    shape = list(array.shape)
    shape[dim] = 1
    return array - _reduction(_logsumexp)(array, dim).reshape(shape)  # type: ignore[no-any-return]


def _is_constant(array: np.ndarray) -> bool:
    return all(x.op == "constant" for x in array.flat)


def _entry(entries: np.ndarray, place: Expr) -> Expr:
    """Of a vector, at a place that varies. It is NaN outside."""
    count = len(entries)
    place = where(place < 0, place + count, place)
    if _is_constant(entries):
        found = apply("lookup", table([x.value for x in entries]) + place)
        return where((place >= 0) & (place < count), found, NAN)
    return reduce(lambda rest, i: where(equal(place, i), entries[i], rest), range(count), NAN)


def _take(array: np.ndarray, places: np.ndarray, axis: int) -> np.ndarray:
    array = np.moveaxis(array, axis, -1)
    vectors = array.reshape(-1, array.shape[-1])
    found = np.array([[_entry(vector, place) for place in places.flat] for vector in vectors])
    return np.moveaxis(found.reshape(*array.shape[:-1], -1), -1, axis)


def _index(array: np.ndarray, indices: list[np.ndarray | None], is_mask: bool) -> np.ndarray | None:
    *before, places = indices
    if is_mask or places is None or any(index is not None for index in before):
        return None
    return _take(array, places, len(before))


def _index_put(
    array: np.ndarray, indices: list[np.ndarray], values: np.ndarray, accumulate: bool = False, is_mask: bool = False
) -> np.ndarray | None:
    """array[mask] = a number."""
    if not is_mask or len(indices) > 1 or values.size > 1 or accumulate:
        return None
    mask = indices[0].reshape(indices[0].shape + (1,) * (array.ndim - indices[0].ndim))
    return each(where, mask, values.item(), array)


def _searchsorted(edges: np.ndarray, x: object, right: bool = False, side: str | None = None) -> np.ndarray | None:
    right = right or side == "right"
    if edges.ndim > 1:
        return None
    if not _is_constant(edges):
        return each(lambda x: total(edge <= x if right else edge < x for edge in edges), x)
    if right:
        ascending = table([edge.value for edge in edges])
        return each(lambda x: apply("search", x, ascending, len(edges)), x)
    mirrored = table([-edge.value for edge in edges[::-1]])
    return each(lambda x: len(edges) - apply("search", -x, mirrored, len(edges)), x)


def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(a @ b)


def _of_matrices(fn: Rule) -> Rule:
    """Of single matrices, or of stacks of one."""

    def rule(*args: object, **kwargs: object) -> object:
        arrays = [x for x in args if isinstance(x, np.ndarray)]
        if any(math.prod(x.shape[:-2]) > 1 for x in arrays):
            return None
        return fn(*(x.reshape(x.shape[-2:]) if isinstance(x, np.ndarray) else x for x in args), **kwargs)

    return rule


def _solve(matrix: np.ndarray, b: np.ndarray, left: bool = True) -> np.ndarray:
    return matrices.solve(matrix, b) if left else matrices.solve(matrix.T, b.T).T


def _solve_triangular(
    matrix: np.ndarray, b: np.ndarray, upper: bool, left: bool = True, unitriangular: bool = False
) -> np.ndarray:
    if not left:
        return _solve_triangular(matrix.T, b.T, not upper, True, unitriangular).T
    if unitriangular:
        matrix = np.where(np.eye(len(matrix), dtype=bool), np.array(ONE), matrix)
    if upper:
        return matrices.solve_lower(matrix[::-1, ::-1], b[::-1])[::-1]
    return matrices.solve_lower(matrix, b)


def _cholesky_solve(b: np.ndarray, factor: np.ndarray, upper: bool = False) -> np.ndarray:
    lower = factor.T if upper else factor
    return _solve_triangular(lower.T, matrices.solve_lower(lower, b), upper=True)


def _slogdet(matrix: np.ndarray) -> tuple[Expr, Expr]:
    pivots = matrices.signed_pivots(matrix)
    return reduce(operator.mul, [(x > 0) - (x < 0) for x in pivots]), total(log(abs(x)) for x in pivots)


_ON_ARRAYS: dict[str, Rule] = {
    "sum": _reduction(total),
    "mean": _reduction(lambda values: total(values) / len(values)),
    "prod": _reduction(lambda values: reduce(operator.mul, values, ONE)),
    "var": _variance,
    "amin": _reduction(lambda values: minimum(*values)),
    "amax": _reduction(lambda values: maximum(*values)),
    "all": _reduction(lambda values: reduce(operator.and_, map(_truth, values), ONE)),
    "any": _reduction(lambda values: reduce(operator.or_, map(_truth, values), ZERO)),
    "logsumexp": _reduction(_logsumexp),
    "min": _extreme(minimum),
    "max": _extreme(maximum),
    "argmin": lambda array, dim=None: _extreme(minimum)(array, dim)[1],
    "argmax": lambda array, dim=None: _extreme(maximum)(array, dim)[1],
    "linalg_vector_norm": _norm,
    "log_softmax": _log_softmax,
    "softmax": lambda array, dim: each(exp, _log_softmax(array, dim)),
    "cumsum": lambda array, dim: np.cumsum(array, dim),
    "cumprod": lambda array, dim: np.cumprod(array, dim),
    "trace": lambda matrix: total(matrix.diagonal()),
    **dict.fromkeys(("mm", "mv", "bmm", "dot", "vdot"), _matmul),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), lambda x, a, b, beta=1, alpha=1: x * beta + (a @ b) * alpha),
    "index": _index,
    "index_put": _index_put,
    "index_select": lambda array, dim, places: _take(array, places, dim),
    "take": lambda array, places: _take(array.ravel(), places, 0),
    "gather": lambda array, dim, places: _take(array, places, 0) if array.ndim == 1 else None,
    "searchsorted": _searchsorted,
    "bucketize": lambda x, edges, right=False: _searchsorted(edges, x, right),
    "linalg_solve_ex": _of_matrices(_solve),
    "linalg_inv_ex": _of_matrices(lambda matrix: matrices.solve(matrix, each(as_expr, np.eye(len(matrix))))),
    "linalg_det": _of_matrices(lambda matrix: reduce(operator.mul, matrices.signed_pivots(matrix))),
    "linalg_slogdet": _of_matrices(_slogdet),
    "linalg_cholesky_ex": _of_matrices(
        lambda x, upper=False: matrices.cholesky(x.T).T if upper else matrices.cholesky(x)
    ),
    "linalg_solve_triangular": _of_matrices(_solve_triangular),
    "cholesky_solve": _of_matrices(_cholesky_solve),
}
RULES = _ELEMENTWISE.keys() | _ON_ARRAYS.keys()
# What rules take by name. Torch passes the rest by position, in the order of the operator's schema.
_OPTIONS = {"alpha", "beta", "value", "rounding_mode", "decimals", "right", "side", "left", "upper", "unitriangular"}
_OPTIONS |= {"is_mask", "correction"}


def by_name(name: str, arguments: Mapping[str, Any]) -> object:
    """The rule of that name, on arguments that are named as in the operator's schema."""
    if arguments.get("sorter") is not None:
        return None
    kept = {key: value for key, value in arguments.items() if key not in _IGNORED}
    if name in _ON_ARRAYS:
        options = {key: kept.pop(key) for key in _OPTIONS & kept.keys()}
        return _ON_ARRAYS[name](*kept.values(), **options)
    options = {key: kept.pop(key) for key in {"rounding_mode", "decimals"} & kept.keys()}
    return each(partial(_ELEMENTWISE[name], **options), *kept.values())


def work(name: str, arguments: Mapping[str, Any]) -> int:
    """About how many expressions a rule would make."""
    arrays = [value for value in arguments.values() if isinstance(value, np.ndarray)]
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return int(sum(x is not ZERO for x in arrays[-2].flat) * arrays[-1].shape[-1])
    if name.startswith("linalg") and name != "linalg_vector_norm":
        return int(arrays[0].shape[-1] ** 3)
    if name in _ELEMENTWISE:
        return math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
    return sum(
        x.op != "constant" if name in ("index", "searchsorted") else x is not ZERO for a in arrays for x in a.flat
    )


def converted(array: np.ndarray, name: str, source: torch.dtype, target: torch.dtype) -> np.ndarray:
    """What is stored in a tensor of type `target`, where that is not the rule's result itself."""
    if name.startswith("bitwise") and target != torch.bool:
        raise Unlowerable("it works on the bits of integers")
    if target == torch.bool and (name == "add" or (name in ("to_copy", "copy") and source != torch.bool)):
        return each(_truth, array)
    is_truncated = name in ("to_copy", "copy") and source.is_floating_point and not target.is_floating_point
    return each(_trunc, array) if is_truncated else array
