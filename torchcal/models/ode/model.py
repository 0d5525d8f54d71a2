"""The model, and its predictor."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import get_args

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import UserData, as_numpy, as_tensor, numeric_or_opaque
from torchcal.errors import InputError, brief
from torchcal.execution import Setup, require_arguments
from torchcal.internals import shallow_copy
from torchcal.models import inner_solvers
from torchcal.models.model import Model
from torchcal.models.ode.inputs import (
    Dose,
    Equations,
    Experiment,
    Function,
    Output,
    Quantity,
    Readings,
    Solver,
    SteadyState,
    Tolerances,
)
from torchcal.models.ode.solve import Solve
from torchcal.models.predictor import Member, Predictor
from torchcal.parameters import Parameter
from torchcal.parameters.parameter import as_parameters

_FLOOR = 1e-6  # of rtol × a state's scale, in place of an atol
_ON_WRITING = (
    "Its functions cannot use NumPy, `math`, float() or int() on t, y or a parameter. Write torch.exp for np.exp or "
    "math.exp, a list for np.array, torch.zeros for np.zeros, tc.interpolate for np.interp, and table[t.long()] for "
    "table[int(t)]. The numbers in `meta` are not tensors, so use `math` on those. Check too that `initial` has one "
    "entry for each state."
)


class ODEModel(Model):
    """y(x), where dy/dt = rhs(t, y, *values). It may be stiff, and may have switches and pulses.

    `rhs` and every other function are written in torch for one parameter point, and receive the data set's `meta` if
    they have an argument of that name. Where there is no solution, as past a blow-up, the prediction is infinite.
    Where the solver gives up it is NaN, which the verdict of a fit reports.

    Args:
        rhs: Gives dy/dt, as a tensor in the shape of y or as a tuple of its entries.
        initial: y(t0): numbers, parameters, keys of `meta` or a list of these; initial(*values); or a `SteadyState`.
            A parameter that is not in `params` joins the model's after those, and no function takes it.
        params: The parameters whose values those functions take.
        rtol, atol: Each step keeps the error of every state within atol + rtol |y|. By default atol is 10⁻⁶ rtol of the
            largest size that the state has had.
        t0: The time of the start, in the units of x.
        max_steps: A solve that needs more is given up. By default 100,000, or 2,000 under torchdiffeq.
        output: What is predicted from several states: the number of one, or output(y, *values).
        solver: "auto" takes the stiff method for the rows that need it. "stiff", "nonstiff" and "torchdiffeq" take one
            method for all.
        breakpoints: More times at which steps must stop, given as a dose's times are. Those in `rhs` are found.
        doses: A list of `Dose`, or doses(*values), which returns one.

    Example:
        ```python
        decay = tc.ODEModel(lambda t, y, k: -k * y, 0.0, [k], doses=[tc.Dose([0, 12, 24], 0, 100.0)])
        decay([6.0, 30.0], 0.1)  # y at two times, for k = 0.1
        ```
    """

    def __init__(
        self,
        rhs: Function,
        initial: Quantity | SteadyState,
        params: Iterable[Parameter] = (),
        rtol: float = 1e-6,
        atol: float | None = None,
        *,
        t0: float = 0.0,
        max_steps: int | None = None,
        output: Output = None,
        solver: Solver = "auto",
        breakpoints: Quantity = (),
        doses: Sequence[Dose] | Dose | Function = (),
    ) -> None:
        if not callable(rhs):
            raise InputError(f"An ODEModel's first argument is a function rhs(t, y, *values), not {rhs!r}.")
        if not (0 < rtol < 1 and (atol is None or 0 < atol < math.inf) and (max_steps is None or max_steps >= 20)):
            raise InputError(f"Expected 0 < rtol < 1, atol > 0 and max_steps ≥ 20; got {rtol}, {atol}, {max_steps}.")
        if solver not in get_args(Solver):
            raise InputError(f"An ODEModel's solver is one of {get_args(Solver)}, not {solver!r}.")
        if not math.isfinite(t0):
            raise InputError(f"An ODEModel's t0 is a finite number, not {t0}.")
        tolerances = Tolerances(rtol, atol or 0, 0 if atol else _FLOOR * rtol, max_steps)
        equations = Equations(rhs, initial, as_parameters(params), t0, doses, breakpoints, solver, tolerances)
        super().__init__(rhs, equations.params)
        self.equations = equations
        self.chosen = self._checked(output)

    def _checked(self, output: Output) -> Output:
        if not (output is None or isinstance(output, Integral) or callable(output)):
            raise InputError(f"An output is the index of a state, or a function output(y, *values), not {output!r}.")
        require_arguments(output, ["y"], self.params[: self.equations.taken], "The ODE's output")
        return output

    def output(self, output: Output) -> "ODEModel":
        """The model of the state with the number `output`, or of output(y, *values). All outputs share one solve."""
        model = shallow_copy(self)
        del model.chosen  # which may be a submodule
        model.chosen = self._checked(output)
        return model

    def bind(self, x: UserData, meta: Mapping[str, UserData] | None = None) -> Predictor:
        times = numeric_or_opaque(x)
        t0 = self.equations.t0
        if not isinstance(times, Tensor) or times.ndim != 1 or not len(times) or not times.isfinite().all():
            raise InputError("The x of an ODEModel is its times: one finite number for each point.")
        if times.min() < t0:
            raise InputError(f"The time {times.min():g} is before the initial state, at t0={t0:g}. Set t0=.")
        return ODEPredictor(self, as_numpy(times) - t0, meta or {})

    def _label(self) -> str:
        """That of the solve, which all its outputs share."""
        return super().__repr__()

    def __repr__(self) -> str:
        chosen = "" if self.chosen is None else f".output({getattr(self.chosen, '__name__', self.chosen)})"
        return self._label() + chosen


@contextmanager
def _explained(label: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        advice = "" if isinstance(error, KeyError) else f"\n{_ON_WRITING}"
        raise InputError(f"{label} failed with {brief(error)}{advice}") from error


class ODEPredictor(Predictor):
    def __init__(self, model: ODEModel, elapsed: np.ndarray, meta: Mapping[str, UserData]) -> None:
        super().__init__(model.params)
        self.model = model
        self.elapsed = elapsed
        self.experiment = Experiment(model.equations, meta)
        self.alone: list[Solve] = []  # for calls outside a problem, once there has been one

    def kind(self) -> object:
        equations = self.model.equations
        return ODEPredictor, equations.t0, equations.tolerances, equations.solver

    def readings(self, columns: np.ndarray) -> Readings:
        """Given where the values lie in θ, end to end."""
        parts = np.split(columns, np.cumsum([math.prod(shape) for shape in self.shapes], dtype=int))
        shaped = [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=False)]
        return Readings(self.experiment, self.model.chosen, self.elapsed, shaped)

    def rows(self, values: Sequence[Tensor], mapped: bool) -> Tensor:
        like = values[0] if values else next(self.parameters(), as_tensor(0.0))
        theta = torch.cat([value.reshape(len(value), -1) for value in values], 1) if values else like.new_zeros(1, 0)
        with _explained("The ODE model"):
            if not self.alone:
                width = theta.shape[1]
                self.alone.append(Solve([self.readings(np.arange(width))], width, self.model._label()))
            (solve,) = self.alone
            if (complaints := inner_solvers.complaints_wanted()) is not None:
                complaints += solve.verify(theta.detach())
                inner_solvers.note_failure(solve.why_failed(theta.detach()))
            return solve(theta)  # type: ignore[no-any-return]

    @classmethod
    def stack(cls, members: Sequence[Member], setup: Setup) -> nn.Module:
        readings = [m.predictor.readings(np.asarray(setup.layout.columns(m.predictor.params))) for m in members]
        with _explained(f"The ODE model of {members[0].label}"):
            solve = Solve(readings, setup.probes.shape[1], members[0].predictor.model._label())
            solve(setup.probes[:1])
        return solve
