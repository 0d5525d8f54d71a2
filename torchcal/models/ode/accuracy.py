"""Whether a step was accurate enough, and whether stability limited it."""

from typing import NamedTuple

from torchcal.models.ode.methods import Step, Vector
from torchcal.sequential.expressions import (
    INFINITY,
    ONE,
    Expr,
    clamp,
    is_finite,
    magnitude,
    maximum,
    minimum,
    tangent,
    total,
    variable,
    variables,
    where,
)

_UNDERFLOW = 1e-300
_WIDEST_RANGE = 1e-16  # of scales. Following every state from a smaller size would cost steps for nothing
# Of the span. Growth from exactly zero, as t^0.5, looks the same at every scale, so no step would be short enough.
_ALWAYS_SHORT = 1e-9
# The derivative is held to rtol of its own size, and of these shares of its peak and of the state.
_SHARE_OF_PEAK = 0.1
_SHARE_OF_STATE = 1e-3
# During a pulse or a fast transition the derivative in its timing is huge, and then nearly cancels. So it is held to
# rtol of what may be left, this multiple of the state's scale, though to no less than a share of its own size.
_LASTING = 3.0
_TIGHTEST = 1e-4


def _tangents(vector: Vector) -> list[Expr]:
    return [tangent(x) for x in vector]


class Judgement(NamedTuple):
    error: Expr  # in units of the tolerance; NaN if the step left the function's domain
    is_stiff: Expr
    scales: dict[Expr, Expr]  # the assignments that go with accepting the step


class Accuracy:
    """Each state has a scale, the largest size that it has had, so that no choice of units matters.

    A state that starts from zero has no size yet. It counts as having had what the terms of its slope could make of it
    over the span, though no more than the `reference`: the smallest of the first states that were not zero.
    """

    def __init__(self, state: Vector, rtol: Expr, atol: Expr, floor: Expr, span: Expr, stiff_product: float) -> None:
        self.stiff_product = stiff_product
        self.state = state
        self.rtol = rtol
        self.atol = atol
        self.floor = floor
        self.span = span
        self.reference = variable("reference")
        self.scales = variables("scale", len(state))
        self.tangent_scales = variables("tangent scale", len(state))

    def judge(self, step: Step, h: Expr, slope: Vector, with_tangent: bool) -> Judgement:
        """`with_tangent` also controls the derivative in one generic direction.

        The gradient is that of the steps, and those that suit a state at rest would not resolve its response.
        """
        reference = where(self.reference > 0, self.reference, _smallest([abs(y) for y in self.state]))
        has_scale = is_finite(reference)
        reference = where(has_scale, reference, maximum(*map(abs, step.end)))
        scales = []
        for scale, y, end, rate in zip(self.scales, self.state, step.end, slope, strict=True):
            reach = self.span * maximum(magnitude(rate), abs(end - y) / h)
            scales.append(maximum(scale, abs(y), clamp(reach, _WIDEST_RANGE * reference, reference)))
        floors = [self.floor * scale + (self.atol + _UNDERFLOW) for scale in scales]
        sizes = [maximum(abs(y), abs(end)) for y, end in zip(self.state, step.end, strict=True)]
        error = _worst(
            step.error, step.coarse_error, [floor + self.rtol * size for floor, size in zip(floors, sizes, strict=True)]
        )
        is_short = h < _ALWAYS_SHORT * self.span
        is_rising = h * maximum(*map(abs, slope)) <= reference
        error = where(is_short & ~has_scale & is_rising, minimum(error, 0.01), error)
        error = where(is_finite(maximum(*sizes)), error, INFINITY)
        assignments = dict(zip(self.scales, scales, strict=True)) | {self.reference: reference}
        is_stiff = _is_stiff(h / self.stiff_product, *step.stiffness) if step.stiffness else ~ONE
        if not with_tangent:
            return Judgement(error, is_stiff, assignments)

        ends = [abs(x) for x in _tangents(step.end)]
        peaks = [maximum(scale, end) for scale, end in zip(self.tangent_scales, ends, strict=True)]
        floor_at_rest = where(has_scale, 0, self.floor * maximum(*peaks))
        allowed = []
        for floor, end, peak, size, scale in zip(floors, ends, peaks, sizes, scales, strict=True):
            own = end + _SHARE_OF_PEAK * peak
            lasting = where(has_scale, clamp(_LASTING * scale, _TIGHTEST * own, own), own)
            allowed.append(floor + floor_at_rest + self.rtol * (lasting + _SHARE_OF_STATE * size))
        tangent_error = _worst(_tangents(step.error), _tangents(step.coarse_error), allowed)
        error = where(is_finite(tangent_error) & ~is_short, maximum(error, tangent_error), error)
        if step.stiffness:
            is_stiff |= _is_stiff(h / self.stiff_product, *map(_tangents, step.stiffness))
        return Judgement(error, is_stiff, assignments | dict(zip(self.tangent_scales, peaks, strict=True)))


def _smallest(sizes: Vector) -> Expr:
    """Of those that are not zero."""
    return minimum(*(where(size > 0, size, INFINITY) for size in sizes))


def _worst(errors: Vector, coarse_errors: Vector, allowed: Vector) -> Expr:
    def of(vector: Vector) -> Expr:
        return maximum(*(abs(error) * (1 / bound) for error, bound in zip(vector, allowed, strict=True)))

    worst = of(errors)
    return worst * (worst / maximum(worst, of(coarse_errors) / 10, _UNDERFLOW)) if coarse_errors else worst


def _is_stiff(h: Expr, slopes: Vector, states: Vector) -> Expr:
    return h * h * total(x * x for x in slopes) > total(x * x for x in states)
