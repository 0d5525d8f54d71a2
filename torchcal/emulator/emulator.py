"""A fast stand-in for a simulator, which knows how wrong it may be."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import Numbers, as_numpy, freeze
from torchcal.declarations import Comparison, Constraint, Dataset
from torchcal.declarations.constraint import listed
from torchcal.emulator.designs import names_of
from torchcal.emulator.joint import SampledEmulator
from torchcal.emulator.response import Response
from torchcal.errors import InputError
from torchcal.execution import Context, batched
from torchcal.io.fitted import Fitted
from torchcal.io.frames import in_kind_as, in_order, real_tensor, require_aligned
from torchcal.io.savable import Record
from torchcal.linalg import require_memory
from torchcal.models import Model
from torchcal.models.surrogate import SurrogateModel
from torchcal.parameters import Parameter
from torchcal.terms import Term
from torchcal.terms.term import On
from torchcal.transforms import Transform


@dataclass(frozen=True, repr=False)
class LeaveOneOut:
    """Each run less its prediction from the other runs, and the standard deviation claimed, as (runs, outputs)."""

    errors: np.ndarray
    sd: np.ndarray
    spread: np.ndarray  # each output's standard deviation over the design

    @property
    def z(self) -> np.ndarray:
        """The errors in units of their claimed standard deviations, for the outputs that vary."""
        return self.errors[:, self.spread > 0] / self.sd[:, self.spread > 0]

    @property
    def coverage(self) -> float:
        """The share of the errors within the 95% interval."""
        return float((np.abs(self.z) < 1.96).mean())

    @property
    def relative_error(self) -> float:
        """The root mean square error, in units of each output's spread."""
        return float(np.sqrt(np.mean((self.errors[:, self.spread > 0] / self.spread[self.spread > 0]) ** 2)))

    def __repr__(self) -> str:
        return (
            f"Leave-one-out error {self.relative_error:.2g} of the outputs' spread; {self.coverage:.1%} within the "
            f"95% interval; the worst is run {np.abs(self.z).max(1).argmax()}, at {np.abs(self.z).max():.1f} sd"
        )


class Emulator(Fitted):
    """Principal components of a simulator's outputs, each with a Gaussian process over its parameters.

    Calling it gives `mean`. It warns outside its design. Its parameters are the outputs' average and components, and
    its results have their dtype, but the processes are always evaluated in float64.

    Args:
        components: How many to keep. By default up to 20, until 1e-5 of the variance is left.

    Example:
        ```python
        emulator = tc.Emulator().fit(design, tc.simulate(simulator, design))
        posterior = tc.sample(tc.Problem(emulator.constraint(params, data)))
        ```
    """

    KIND = "Emulator"

    UNFITTED = "The Emulator has not been fitted. Call .fit(design, outputs) first."

    def __init__(self, components: int | None = None) -> None:
        super().__init__()
        self._configure(components=components)
        self.columns: list[str] | None = None

    def _configure(self, *, components: int | None) -> None:  # type: ignore[override]
        if components is not None and (not isinstance(components, Integral) or components < 1):
            raise InputError(f"components must be a whole number of 1 or more, not {components!r}.")
        self.components = components

    def fit(self, design: ArrayLike, outputs: ArrayLike) -> Self:
        """`design` is (runs, ndim) and `outputs` is (runs, points). The names of the design's columns are kept."""
        require_aligned(design=design, outputs=outputs)
        given = real_tensor(design, "The design"), real_tensor(outputs, "The outputs")
        device = self._follow(design, outputs)
        inputs, results = ((a[:, None] if a.ndim == 1 else a).detach().cpu() for a in given)
        _require_usable(inputs, results)
        require_memory(len(inputs))
        with self._refitting():
            self.principal = Response.fitted(inputs, results, self.components, device)
            self.columns = names_of(design)
        return self

    @property
    def response(self) -> Response:
        """The fitted components and processes, as an `nn.Module`."""
        self._require_fitted()
        return self.principal

    def mean(self, theta: ArrayLike) -> Numbers:
        """The predicted outputs, (..., points), at `theta` of shape (..., ndim)."""
        return self._at(self.response.mean, theta)

    forward = mean

    def var(self, theta: ArrayLike) -> Numbers:
        """(..., points): the variance of the emulator's own error in each output, at `theta`."""
        return self._at(self.response.variance, theta)

    def covariance(self, theta: ArrayLike) -> Numbers:
        """(..., points, points): the covariance of the emulator's own errors, at `theta`."""
        return self._at(self.response.covariance, theta)

    def _at(self, fn: Callable[[Tensor], Tensor], theta: ArrayLike) -> Numbers:
        tensor = real_tensor(in_order(theta, self.columns, "theta"), "theta").to(self.response.centre)
        ndim = len(self.response.centre)
        if tensor.shape[-1:] != (ndim,):
            raise InputError(f"Expected {ndim} values along the last axis; got shape {tuple(tensor.shape)}.")

        rows = tensor.reshape(-1, ndim)
        self.response.warn_outside(rows, self.columns or [f"column {i}" for i in range(ndim)])
        result = fn(rows).to(self.placement)
        return in_kind_as(result.reshape(tensor.shape[:-1] + result.shape[1:]), theta)

    def leave_one_out(self) -> LeaveOneOut:
        """With the components and the hyperparameters held at their values from all the runs."""
        response = self.response
        errors, variances = response.surface.left_out()
        basis = response.basis.to(errors)
        sd = (variances @ basis.square() + response.truncated.square().sum(0)).sqrt()
        return LeaveOneOut(*map(as_numpy, (errors @ basis + response.residuals, sd, response.spread)))

    def constraint(
        self,
        params: Parameter | Iterable[Parameter],
        data: Dataset | Iterable[Dataset],
        terms: Term | Iterable[Term] = (),
        space: Transform | None = None,
    ) -> Constraint:
        """The emulated simulator set against data, with the emulator's own error among theirs.

        Args:
            params: The simulator's parameters, in the order of the design's columns.
            data: The measurements of the outputs. Several data sets, as from several sensors, take them in turn.
            terms: Other sources of error.
            space: In which each data set is compared.
        """
        params = self._checked(params)
        datasets = listed(data, Dataset, "The data")
        sizes = [len(dataset) for dataset in datasets]
        if sum(sizes) != self.response.size:
            raise InputError(
                f"The emulator has {self.response.size} outputs, but the data have {' + '.join(map(str, sizes))} "
                "points. Fit it to the outputs that were measured, as outputs[:, measured]."
            )
        comparisons = []
        start = 0
        for dataset in datasets:
            outputs = slice(start, start + len(dataset))
            comparisons.append(Comparison(dataset, SurrogateModel(self.response, params, outputs), space))
            start = outputs.stop
        return Constraint(comparisons, [self.term(params, on=comparisons), *listed(terms, Term, "The terms")])

    def model(self, params: Parameter | Iterable[Parameter]) -> Model:
        """The emulated mean, at the points of the runs whatever x is. `params` are the design's columns, in order."""
        return SurrogateModel(self.response, self._checked(params))

    def term(self, params: Parameter | Iterable[Parameter], on: On = None) -> Term:
        """The emulator's covariance, as a term. It reaches a comparison's space by the delta method.

        Args:
            params: The same as were given to `model`.
            on: The comparison, its data set, or a list of them, that the term covers. By default its whole constraint.
        """
        params = self._checked(params)
        return Term(_Covariance(freeze(copy.deepcopy(self.response))), params, "matrix", on, name="emulator")

    def sampled(self, params: Parameter | Iterable[Parameter], prefix: str = "emulator") -> SampledEmulator:
        """The model, term and runs of a calibration in which the hyperparameters are unknowns too.

        Args:
            params: The simulator's parameters, in the order of the design's columns.
            prefix: Begins the names of the hyperparameters.
        """
        return SampledEmulator(freeze(copy.deepcopy(self.response)), self._checked(params), prefix)

    def _checked(self, params: Parameter | Iterable[Parameter]) -> list[Parameter]:
        return self.response.checked(params, self.columns)

    def record(self) -> Record:
        return {"settings": {"components": self.components}, "columns": self.columns, "fit": self.response.record()}

    def _restore(self, record: Record) -> None:
        self.principal = Response.from_record(record["fit"])
        self.columns = record["columns"]

    def __repr__(self) -> str:
        if not self.is_fitted:
            return "Emulator(not fitted)"
        runs, ndim = self.response.design.shape
        components, outputs = self.response.basis.shape
        return f"Emulator({runs} runs, {ndim} parameter(s), {outputs} output(s) in {components} component(s))"


def _require_usable(inputs: Tensor, results: Tensor) -> None:
    if inputs.ndim != 2 or results.ndim != 2 or len(inputs) != len(results):
        raise InputError(
            "Expected a design (runs, parameters) and outputs (runs, points), "
            f"not {tuple(inputs.shape)} and {tuple(results.shape)}."
        )
    if len(bad := np.flatnonzero(~as_numpy(torch.cat([inputs, results], 1).isfinite().all(1)))):
        raise InputError(
            f"{len(bad)} run(s) are not finite, the first at index {bad[0]}. Repeat them, or fit design[ok] and "
            "outputs[ok], where ok = np.isfinite(outputs).all(1)."
        )
    if len(inputs) < inputs.shape[1] + 3:  # more runs than a process has hyperparameters
        raise InputError(f"{len(inputs)} runs are too few for {inputs.shape[1]} parameters. Take 10 or more each.")
    if len(fixed := (inputs == inputs[0]).all(0).nonzero()):
        raise InputError(f"Column {int(fixed[0])} of the design never varies. Leave it out.")
    if (results == results[0]).all():
        raise InputError("Every run gave the same outputs, so there is nothing to emulate.")
    firsts = np.unique(as_numpy(torch.cat([inputs, results], 1)), axis=0, return_index=True)[1]
    if len(repeats := np.setdiff1d(np.arange(len(inputs)), firsts)):
        raise InputError(
            f"{len(repeats)} run(s) repeat an earlier one exactly, the first at index {repeats[0]}. Drop them: "
            "each would predict its twin, and so hide the emulator's errors."
        )


class _Covariance(nn.Module):
    def __init__(self, response: Response) -> None:
        super().__init__()
        self.response = response

    def forward(self, c: Context, *values: Tensor) -> Tensor:
        self.response.require_size(len(c))
        theta = torch.cat([value.reshape(-1) for value in values])
        return batched(self._rows)(theta) * torch.outer(c.slope, c.slope)

    def _rows(self, theta: Tensor) -> Tensor:
        result = self.response.covariance(theta.reshape(-1, theta.shape[-1]).to(self.response.centre)).to(theta)
        return result.reshape(theta.shape[:-1] + result.shape[1:])
