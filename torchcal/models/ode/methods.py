"""The formulas of one step. The methods are from Hairer and Wanner, Solving Ordinary Differential Equations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchcal.models.ode.system import TIME
from torchcal.sequential.derivatives import cotangents, tangents
from torchcal.sequential.expressions import ONE, Expr, is_finite, ordered, substitute, total, where
from torchcal.sequential.matrices import SparseLU

Vector = Sequence[Expr]


class Field(NamedTuple):
    """A smooth right-hand side, in TIME and `state`."""

    slope: Vector
    state: Vector
    inside: Callable[[Expr], Expr]  # keeps a time off the switches on either side, where the slope may be undefined

    def at(self, roots: Vector, t: Expr, y: Vector) -> list[Expr]:
        return substitute(roots, {TIME: self.inside(t), **dict(zip(self.state, y, strict=True))})

    def __call__(self, t: Expr, y: Vector) -> list[Expr]:
        return self.at(self.slope, t, y)

    def rates(self, roots: Vector) -> list[Expr]:
        """Their derivatives along a solution."""
        return tangents(roots, {TIME: ONE, **dict(zip(self.state, self.slope, strict=True))})


class Step(NamedTuple):
    end: Vector
    error: Vector
    # Of an explicit method: two nearby states' differences in slope and in value, whose ratio is the fastest rate.
    stiffness: tuple[Vector, Vector] | None = None
    coarse_error: Vector = ()  # of a lower order. How much smaller `error` is says how much smaller still the truth is


class Method(NamedTuple):
    step: Callable[[Field, Expr, Expr], Step]  # from the field's own state, at a time and with a size
    error_order: int
    stiff_product: float = 0  # h λ of an explicit step that stability limits, and not accuracy


def _combined(weights: Sequence[float], vectors: Sequence[Vector]) -> list[Expr]:
    return [total(w * x for w, x in zip(weights, entries, strict=True)) for entries in zip(*vectors, strict=True)]


def _moved(y: Vector, factor: Expr | float, direction: Vector) -> list[Expr]:
    return [a + factor * b for a, b in zip(y, direction, strict=True)]


_DORMAND_PRINCE = (
    (1 / 5, [1 / 5]),
    (3 / 10, [3 / 40, 9 / 40]),
    (4 / 5, [44 / 45, -56 / 15, 32 / 9]),
    (8 / 9, [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729]),
    (1, [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656]),
    (1, [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]),
)
_DORMAND_PRINCE_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


def _dormand_prince(f: Field, t: Expr, h: Expr) -> Step:
    """Explicit, of order 5, with an error estimate of order 4."""
    stages = [f.state]
    slopes = [f(t, f.state)]
    for fraction, weights in _DORMAND_PRINCE:
        stages.append(_moved(f.state, h, _combined(weights, slopes)))
        slopes.append(f(t + fraction * h, stages[-1]))
    error = [h * x for x in _combined(_DORMAND_PRINCE_ERROR, slopes)]
    return Step(stages[-1], error, (_moved(slopes[-1], -1, slopes[-2]), _moved(stages[-1], -1, stages[-2])))


def _dormand_prince_8(f: Field, t: Expr, h: Expr) -> Step:
    """Explicit, of order 8, with error estimates of orders 5 and 3. SciPy has its coefficients."""
    from scipy.integrate import DOP853

    stages = [f.state]
    slopes = [f(t, f.state)]
    for fraction, weights in zip([*DOP853.C[1:].tolist(), 1], [*DOP853.A[1:].tolist(), DOP853.B.tolist()], strict=True):
        stages.append(_moved(f.state, h, _combined(weights[: len(slopes)], slopes)))
        slopes.append(f(t + fraction * h, stages[-1]))
    error, coarse = ([h * x for x in _combined(weights.tolist(), slopes)] for weights in (DOP853.E5, DOP853.E3))
    return Step(stages[-1], error, (_moved(slopes[-1], -1, slopes[-2]), _moved(stages[-1], -1, stages[-2])), coarse)


class _Stage(NamedTuple):
    time: float  # cᵢ
    drift: float  # dᵢ
    state: Sequence[float]  # aᵢⱼ
    memory: Sequence[float]  # cᵢⱼ


_RODAS_GAMMA = 0.25
_RODAS_FIFTH = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950)
_RODAS = (
    _Stage(0, 0.25, (), ()),
    _Stage(0.386, -0.1043, (1.544,), (-5.6688,)),
    _Stage(0.21, 0.1035, (0.9466785280815826, 0.2557011698983284), (-2.430093356833875, -0.2063599157091915)),
    _Stage(
        0.63,
        -0.0362,
        (3.314825187068521, 2.896124015972201, 0.9986419139977817),
        (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    ),
    _Stage(1, 0, _RODAS_FIFTH, (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160)),
    _Stage(
        1,
        0,
        (*_RODAS_FIFTH, 1),
        (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054),
    ),
)
_SINGULAR = {"sqrt", "pow", "log", "div"}


def _rodas(f: Field, t: Expr, h: Expr) -> Step:
    """An L-stable Rosenbrock method of order 4, with an error estimate of order 3. It needs no iteration:

    (1/(γh) − J) uᵢ = f(t + cᵢ h, y + Σ aᵢⱼ uⱼ) + Σ cᵢⱼ uⱼ / h + dᵢ h ∂f/∂t
    """
    y = f.state
    in_state = [cotangents([(slope, ONE)], y) for slope in f.slope]
    entries = [*tangents(f.slope, {TIME: ONE}), *(x for row in in_state for x in row.values())]
    # The slope of √y is infinite at the very zero from which a state may start.
    usable = [where(is_finite(x), x, 0) if any(part.op in _SINGULAR for part in ordered([x])) else x for x in entries]
    now = dict(zip(entries, f.at(usable, t, y), strict=True))
    drift = [h * now[x] for x in entries[: len(y)]]
    rows = [{j: -now[row[name]] for j, name in enumerate(y) if name in row} for row in in_state]
    factors = SparseLU([row | {i: row.get(i, 0) + 1 / h / _RODAS_GAMMA} for i, row in enumerate(rows)])

    changes: list[Vector] = []
    for stage in _RODAS:
        state = _combined([1, *stage.state], [y, *changes])
        right = _moved(f(t + stage.time * h, state), stage.drift, drift)
        changes.append(factors.solve(_moved(right, 1 / h, _combined(stage.memory, changes)) if changes else right))
    return Step(_moved(state, 1, changes[-1]), changes[-1])


FIFTH_ORDER = Method(_dormand_prince, error_order=5, stiff_product=2.0)  # stable up to 3.3
EIGHTH_ORDER = Method(_dormand_prince_8, error_order=8, stiff_product=4.0)  # stable up to 6.4
STIFF = Method(_rodas, error_order=4)
