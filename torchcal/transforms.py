"""Pointwise maps: the space in which data and model are compared, and what follows `model | ...`."""

import copy
from collections.abc import Callable, Hashable, Iterable

import torch
from scipy import stats
from torch import Tensor, nn

from torchcal.arrays import ArrayLike, Numbers, as_tensor, hold, in_kind_of
from torchcal.chart import Chart
from torchcal.copies import on_copies
from torchcal.errors import InputError
from torchcal.execution import CallFunction, Context, broadcasts
from torchcal.execution.compiled import is_broadcasting
from torchcal.parameters import Parameter, Parametric
from torchcal.parameters.joint import PriorLike

__all__ = ["Chart", "Learned", "Transform", "exp", "identity", "log", "scale"]


class Transform(Parametric):
    """A pointwise map g, as a comparison's space or after a model.

    Args:
        fn: g(y, *values), written in torch.
        params: The parameters whose values it takes.
        inverse: g⁻¹, with the same arguments, which is needed to report in physical units.
        derivative: g′, likewise. By default it comes from autograd.
        name: For messages and the labels of plots.
    """

    def __init__(
        self,
        fn: Callable[..., Tensor],
        params: Iterable[Parameter] = (),
        inverse: Callable[..., Tensor] | None = None,
        derivative: Callable[..., Tensor] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(params)
        self.fn = fn
        self.inverse_fn = inverse
        self.derivative_fn = derivative
        self.name = name or getattr(fn, "__name__", type(fn).__name__)

    def _evaluate(self, fn: Callable[..., Tensor], y: ArrayLike, values: tuple[ArrayLike, ...]) -> Numbers:
        tensor = y if isinstance(y, Tensor) and y.is_floating_point() else as_tensor(y)
        return in_kind_of(on_copies(fn, tensor, *(as_tensor(v, tensor) for v in self.or_held(values))), y, *values)

    def forward(self, y: ArrayLike, *values: ArrayLike) -> Numbers:
        return self._evaluate(self.fn, y, values)

    def derivative(self, y: ArrayLike, *values: ArrayLike) -> Numbers:
        """g′ at `y`, under the given `values` or else the held ones."""
        return self._evaluate(self.derivative_fn or torch.func.grad(lambda *a: on_copies(self.fn, *a).sum()), y, values)

    def inverse(self, y: ArrayLike, *values: ArrayLike) -> Numbers:
        """g⁻¹ at `y`, under the given `values` or else the held ones, if the transform was given an inverse."""
        if self.inverse_fn is None:
            raise InputError(f"The transform {self.name!r} has no inverse. Build it as tf.Transform(fn, inverse=...).")
        return self._evaluate(self.inverse_fn, y, values)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(p.name for p in self.params)})" if self.params else self.name


class Learned(Transform):
    """An increasing g to be inferred, as a comparison's `space`: a chart with knots placed among the values `y`.

    Its one parameter has the steps of log g′ from knot to knot. g keeps the median of y, and its slopes have a
    geometric mean of 1, so that errors in it have the units of y.

    Args:
        knots: How many.
        prior: That of each step, by default N(0, 1).
        name: That of the parameter.
    """

    def __init__(self, y: ArrayLike, knots: int = 6, prior: PriorLike | None = None, name: str = "chart") -> None:
        chart = Chart.placed(y, knots, degree=2).natural(slope=1.0)
        steps = Parameter(name, stats.norm() if prior is None else prior, shape=chart.size - 2)
        super().__init__(self._value, [steps], self._inverse, self._slope, "learned")
        self.chart = chart

    def _alpha(self, steps: Tensor) -> Tensor:
        """Rows of steps go with rows of y."""
        if steps.shape[-1:] != self.params[0].shape:
            raise InputError(f"{self} has {self.chart.size - 2} steps, and these have shape {tuple(steps.shape)}.")
        alpha = chart_coordinates(self.chart, as_tensor(steps, self.chart.knots))
        return alpha[..., None, :] if steps.ndim > 1 else alpha

    def _value(self, y: Tensor, steps: Tensor) -> Tensor:
        return self.chart(y, self._alpha(steps)).h.to(y)

    def _slope(self, y: Tensor, steps: Tensor) -> Tensor:
        return self.chart(y, self._alpha(steps)).slope.to(y)

    def _inverse(self, h: Tensor, steps: Tensor) -> Tensor:
        return self.chart.inverse(h, self._alpha(steps)).to(h)

    def at(self, steps: ArrayLike) -> Transform:
        """The fixed transform that these values of the `steps` give."""
        fixed = _FixedChart(self.chart, self._alpha(as_tensor(steps)))
        return Transform(fixed, (), fixed.inverse, fixed.slope, self.params[0].name)


class _FixedChart(nn.Module):
    """A module, so that it moves with a problem."""

    alpha: Tensor

    def __init__(self, chart: Chart, alpha: Tensor) -> None:
        super().__init__()
        self.chart = copy.deepcopy(chart).cpu()
        hold(self, alpha=alpha)

    def forward(self, y: Tensor) -> Tensor:
        return self.chart(y, self.alpha).h.to(y)

    def slope(self, y: Tensor) -> Tensor:
        return self.chart(y, self.alpha).slope.to(y)

    def inverse(self, h: Tensor) -> Tensor:
        return self.chart.inverse(h, self.alpha).to(h)


def chart_coordinates(chart: Chart, steps: Tensor) -> Tensor:
    """A learned space's α, from its (..., steps)."""
    log_slopes = nn.functional.pad(steps.cumsum(-1), (1, 0))
    shape = (log_slopes - log_slopes.mean(-1, keepdim=True)).exp() * (chart.widths() @ chart.transform.sign())
    return torch.cat([chart.median - shape @ chart.at_median[1:, None], shape], -1)


def as_transform(value: Transform | Callable[..., Tensor] | None) -> Transform:
    if value is None:
        return identity
    if not callable(value):
        raise InputError(f"Expected a transform such as tc.transforms.log, or a function, not {value!r}.")
    return value if isinstance(value, Transform) else Transform(value)


class OfPrediction(CallFunction):
    """A transform as a call on a context's `ym`: g(ym), or with `scale` the ym g′(ym) of the delta method."""

    def __init__(self, transform: Transform, scale: bool = False) -> None:
        super().__init__()
        self.fn = transform.fn
        self.derivative = transform.derivative
        self.scale = scale
        self.broadcasts = is_broadcasting(transform.fn)
        self._likeness = (OfPrediction, id(transform.fn), id(transform.derivative_fn), scale)

    def likeness(self) -> Hashable:
        return self._likeness

    def forward(self, c: Context, *values: Tensor) -> Tensor:
        return c.ym * as_tensor(self.derivative(c.ym), c.ym) if self.scale else self.fn(c.ym, *values)


@broadcasts
def _unchanged(y: Tensor) -> Tensor:
    return y


@broadcasts
def _log(y: Tensor) -> Tensor:
    return y.log()


@broadcasts
def _exp(y: Tensor) -> Tensor:
    return y.exp()


@broadcasts
def _times(y: Tensor, factor: Tensor) -> Tensor:
    return y * factor


@broadcasts
def _times_exp(y: Tensor, log_factor: Tensor) -> Tensor:
    return y * log_factor.exp()


identity = Transform(_unchanged, inverse=_unchanged, derivative=torch.ones_like, name="identity")
"""y itself, which is the space of a comparison that names none."""

log = Transform(_log, inverse=_exp, derivative=torch.reciprocal, name="log")
"""The natural logarithm, as in `space=tc.transforms.log`."""

exp = Transform(_exp, inverse=_log, derivative=_exp, name="exp")
"""The exponential, as in `model | tc.transforms.exp`."""


def scale(parameter: Parameter, log: bool | None = None) -> Transform:
    """Multiplies by exp(`parameter`), or by the parameter itself under `log=False`."""
    if log is False:
        return Transform(_times, [parameter], inverse=torch.div, name="scale")
    transform = Transform(_times_exp, [parameter], inverse=lambda y, s: _times_exp(y, -s), name="scale")
    transform.assumed_log = [parameter] if log is None else []
    return transform
