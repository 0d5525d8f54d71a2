"""The usual terms. Each is c times a shape, with c = exp(parameter), or the parameter under `log=False`.

`noise`, `systematic` and `kernel` are in the comparison's space. The others are errors of the physical quantity,
and reach that space by the delta method.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.execution import Context, broadcasts
from torchcal.parameters import Parameter, as_parameters
from torchcal.terms.term import Coords, Factor, Fixed, On, Shape, Term


@broadcasts
def constant_amplitude(c: Context, log_amplitude: Tensor) -> Tensor:
    """exp(`log_amplitude`) at every point of the context `c`."""
    return log_amplitude.exp()


@broadcasts
@dataclass(frozen=True)
class x_basis:
    """The basis x / `scale`."""

    scale: float = 1.0

    def __call__(self, c: Context) -> Tensor:
        return c.x / self.scale


@broadcasts
@dataclass(frozen=True)
class exp_growth:
    """The basis exp(slope · x / `scale`), with the slope as its one basis parameter."""

    scale: float = 1.0

    def __call__(self, c: Context, slope: Tensor) -> Tensor:
        return torch.exp(slope * c.x / self.scale)


@broadcasts
def _amplitude(c: Context, amplitude: Tensor) -> Tensor:
    return amplitude


@broadcasts
def _prediction(c: Context) -> Tensor:
    return c.ym_scale


@broadcasts
def _average(c: Context) -> Tensor:
    return (c.y_scale + c.ym_scale) / 2


def _absolute(c: Context) -> Tensor:
    return c.slope


class _Scaled(Term):
    def __init__(
        self,
        name: str,
        kind: str,
        parameter: Parameter | None,
        log: bool | None,
        on: On,
        basis: Shape | None = None,
        basis_params: Iterable[Parameter] = (),
        coords: Coords = None,
        magnitude: ArrayLike | None = None,
    ) -> None:
        if (parameter is None) == (magnitude is None):
            raise InputError(f"{name}() takes either a parameter, to infer its size, or a known magnitude=.")
        if parameter is not None and not isinstance(parameter, Parameter):
            fixed = "magnitude=" if name in ("offset", "normalization") else f'tc.Term(values, kind="{kind}")'
            raise InputError(f"{name}() takes a tc.Parameter, not {parameter!r}. For a known size use {fixed}.")
        own = [] if parameter is None else [parameter]
        basis_params = as_parameters(basis_params)
        inferred = _amplitude if log is False else constant_amplitude
        amplitude = inferred if magnitude is None else Fixed(magnitude, name)
        super().__init__(amplitude, own + basis_params, kind, on, coords, name=name)
        self.basis = basis if basis is None or callable(basis) else Fixed(basis, f"the basis of {name}")
        self.is_uniform = parameter is not None and basis is None
        self.own = len(own)
        self.known_size = None if magnitude is None or np.ndim(magnitude) else float(as_numpy(magnitude))
        self.assumed_log = own if log is None else []

    def _arguments(self) -> list[str]:
        return super()._arguments() if self.known_size is None else [f"magnitude={self.known_size:g}"]

    def factors(self) -> list[Factor]:
        amplitude = Factor(self.fn, self.params[: self.own])
        return [amplitude] if self.basis is None else [amplitude, Factor(self.basis, self.params[self.own :])]


def noise(
    parameter: Parameter,
    *,
    log: bool | None = None,
    basis: Shape | None = None,
    basis_params: Iterable[Parameter] = (),
    on: On = None,
    coords: Coords = None,
) -> Term:
    """Independent errors with standard deviation c, or c · basis(context, *basis_values).

    Args:
        parameter: The size c, in the units of the comparison space.
        log: False if the parameter is c itself. Otherwise it is log c; unless this is True, one that cannot be negative
            is refused as a likely mistake.
        basis: An array with an entry for each point, or a function of the context.
        basis_params: The parameters whose values `basis` takes.
        on: The comparison, its data set, or a list of them, that the term covers. By default its whole constraint.
        coords: A function of x, or of x and meta, whose result the term sees in the place of x.

    Example:
        ```python
        tc.terms.noise(tc.Parameter("log_noise", stats.norm(-3, 1)))
        tc.terms.noise(tc.Parameter("noise", stats.halfnorm(0, 0.1)), log=False)
        ```
    """
    return _Scaled("noise", "diag", parameter, log, on, basis, basis_params, coords)


def noise_fraction(parameter: Parameter, *, log: bool | None = None, on: On = None) -> Term:
    """Independent errors with standard deviation c · ym.

    Args:
        parameter: The size c, a fraction.
        log: False if the parameter is c itself. Otherwise it is log c; unless this is True, one that cannot be negative
            is refused as a likely mistake.
        on: The comparison, its data set, or a list of them, that the term covers. By default its whole constraint.
    """
    return _Scaled("noise_fraction", "diag", parameter, log, on, _prediction)


def model_error(parameter: Parameter, *, averaging: bool = True, log: bool | None = None, on: On = None) -> Term:
    """Independent errors with standard deviation c · (y + ym)/2, or c · ym without `averaging`.

    Args:
        parameter: The size c, a fraction.
        log: False if the parameter is c itself. Otherwise it is log c; unless this is True, one that cannot be negative
            is refused as a likely mistake.
        on: The comparison, its data set, or a list of them, that the term covers. By default its whole constraint.
    """
    return _Scaled("model_error", "diag", parameter, log, on, _average if averaging else _prediction)


def offset(
    parameter: Parameter | None = None, *, magnitude: ArrayLike | None = None, log: bool | None = None, on: On = None
) -> Term:
    """One shift of all points, with standard deviation c.

    Args:
        parameter: The size c, in the units of y, if it is to be inferred.
        magnitude: Or its known value.
        log: False if the parameter is c itself. Otherwise it is log c; unless this is True, one that cannot be negative
            is refused as a likely mistake.
        on: The comparison, its data set, or a list of them, that the term covers. By default its whole constraint.
    """
    return _Scaled("offset", "mode", parameter, log, on, _absolute, magnitude=magnitude)


def normalization(
    parameter: Parameter | None = None, *, magnitude: ArrayLike | None = None, log: bool | None = None, on: On = None
) -> Term:
    """One fractional error of all points: the mode c · ym. Built from the data, it would bias the fit low.

    Args:
        parameter: The size c, a fraction, if it is to be inferred.
        magnitude: Or its known value.
        log: False if the parameter is c itself. Otherwise it is log c; unless this is True, one that cannot be negative
            is refused as a likely mistake.
        on: The comparison, its data set, or a list of them, that the term covers. By default its whole constraint.
    """
    return _Scaled("normalization", "mode", parameter, log, on, _prediction, magnitude=magnitude)


def systematic(
    parameter: Parameter,
    basis: Shape | None = None,
    *,
    log: bool | None = None,
    basis_params: Iterable[Parameter] = (),
    on: On = None,
    coords: Coords = None,
) -> Term:
    """One correlated error of any shape: the mode c · basis(context, *basis_values), or c without a basis.

    Args:
        parameter: The size c.
        basis: An array with an entry for each point, or a function of the context.
        log: False if the parameter is c itself. Otherwise it is log c; unless this is True, one that cannot be negative
            is refused as a likely mistake.
        basis_params: The parameters whose values `basis` takes.
        on: The comparison, its data set, or a list of them, that the term covers. By default its whole constraint.
        coords: A function of x, or of x and meta, whose result the term sees in the place of x.
    """
    return _Scaled("systematic", "mode", parameter, log, on, basis, basis_params, coords)
