"""Local-linear regression of any array on latent coordinates."""

import math
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import Numbers, StateDict, as_numpy, as_tensor, freeze
from torchcal.errors import InputError
from torchcal.execution import Context
from torchcal.io.fitted import Fitted
from torchcal.io.frames import column_names, in_kind_as, in_order, real_tensor, require_aligned
from torchcal.io.savable import Record
from torchcal.models import Model
from torchcal.models.surrogate import Surrogate, SurrogateModel
from torchcal.parameters import Parameter
from torchcal.preimage.latent import as_latent, posterior_mean
from torchcal.preimage.windows import require_mode
from torchcal.seeds import torch_generator
from torchcal.terms import Term
from torchcal.terms.term import On

_RIDGE = 1e-8  # on the slopes, over the window's mean square, so that a design of low rank has a solution
_HELD_OUT = 512  # points, which bounds the cost of the validation
_FEWEST_ERRORS = 20  # in a variance, which they fix to about a third
_LEAST_FREEDOM = 3  # the least whole number at which Student's t has a variance
_GROWTH = 1.6  # from one number of neighbours that is tried to the next
_ELEMENTS = 2**22  # of the offsets from a chunk of targets to all points
_ARRAYS = ("latent", "values", "centre", "scale", "held_out", "errors")


class LocalLinear(Fitted):
    """The intercept of a weighted least-squares fit of the values on [1, z − target]; or their weighted mean.

    Calling it gives `predict`, which is differentiable in the target, the values and the latent. The values are its
    parameter, unless they came with a graph of their own.

    Args:
        mode: "linear" for the intercept, or "constant" for the mean.
        neighbours: The weights are Gaussian in coordinates scaled by their sd, and their width is half the rms distance
            to this many of the target's nearest points. By default, leave-one-out validation chooses the number.

    Example:
        ```python
        times = np.linspace(0, 1, 50)
        fit = tc.preimage.LocalLinear().fit(times, np.c_[np.sin(3 * times), times**2])
        fit.predict(0.5), fit.var(0.5)
        ```
    """

    KIND = "LocalLinear"

    UNFITTED = "This {} is not fitted. Call .fit(latent, values) first."

    latent: Tensor
    values: Tensor
    centre: Tensor
    scale: Tensor
    held_out: Tensor
    errors: Tensor

    def __init__(self, mode: str = "linear", neighbours: int | None = None) -> None:
        super().__init__()
        self._configure(mode=mode, neighbours=neighbours)
        self.count = 0  # of the neighbours in use
        self.widens = True  # whether `var` allows for its own error, as that of format 1 does not
        self.columns: list[str] | None = None

    def _configure(self, *, mode: str, neighbours: int | None) -> None:  # type: ignore[override]
        require_mode(mode)
        if neighbours is not None and (not isinstance(neighbours, Integral) or neighbours < 2):
            raise InputError(f"A window needs a whole number of neighbours, at least 2, not {neighbours!r}.")
        self.mode = mode
        self.neighbours = neighbours

    def fit(self, latent: ArrayLike, values: ArrayLike, latent_sd: ArrayLike | None = None) -> Self:
        """`latent` is (n, d) or (n,), and `values` is (n, ...). `latent_sd` is the noise of the latent, if any."""
        require_aligned(latent=latent, values=values, latent_sd=latent_sd)
        z = as_latent(latent).to(self._follow(latent, values))
        z = z if latent_sd is None else as_tensor(posterior_mean(z, latent_sd), z)
        y = real_tensor(values, "The values").to(z)
        n, d = z.shape
        if y.shape[:1] != (n,):
            raise InputError(f"The latent has {n} rows, and the values have shape {(*y.shape,)}.")
        if not y.isfinite().all():
            raise InputError(f"Row {int((~y.isfinite()).nonzero()[0, 0]) + 1} of the values is not finite.")
        if n < d + 3:
            raise InputError(f"A local fit in {d} coordinate(s) needs at least {d + 3} points, not {n}.")
        centre = z.mean(0)
        variance = z.var(0)
        scale = torch.where(z.amax(0) > z.amin(0), variance, 1).sqrt()
        rows = torch.randperm(n, generator=torch_generator(0))[:_HELD_OUT].to(z.device)
        with self._refitting():
            self._hold(y.clone(), latent=(z - centre) / scale, centre=centre, scale=scale, held_out=rows)
            self.columns = column_names(latent)
            self.widens = True
            self._validate()
        return self

    @torch.no_grad()
    def _validate(self) -> None:
        """Chooses the number of neighbours, and keeps the errors that it leaves."""
        n, d = self.latent.shape
        # Replicates leave together. Each would predict the others, and hide the error between the points.
        distinct, sites = self.latent.unique(dim=0, return_inverse=True)
        sites = sites if len(distinct) >= d + 3 else torch.arange(n, device=sites.device)
        most = n - int(sites.bincount().max())
        counts = {round((d + 2) * _GROWTH**power) for power in range(1 + int(math.log(n / (d + 2), _GROWTH)))}
        counts = {min(count, most) for count in ([self.neighbours] if self.neighbours else counts)}
        spread = self.values.reshape(n, -1).var(0).clamp(1e-200)
        self.count = min(sorted(counts), key=lambda k: float((self._left_out(k, sites)[0] / spread).mean()))
        squares, leverage = self._left_out(self.count, sites)
        self.register_buffer("errors", squares / (1 + leverage), persistent=False)

    def predict(self, targets: ArrayLike) -> Numbers:
        """The response at `targets` of shape (..., d), as (..., *shape). With one coordinate, that axis is optional."""
        return in_kind_as(self._apply_at(targets, self._mean), targets)

    forward = mean = predict

    def var(self, targets: ArrayLike) -> Numbers:
        """At `targets`, the expected squared difference from a new sample.

        It is the leave-one-out error nearby, grown with the leverage, and widened to the variance of Student's t.
        """
        return in_kind_as(self._apply_at(targets, self._variance), targets)

    def model(self, params: Parameter | Iterable[Parameter]) -> Model:
        """The prediction, flattened, as a model of the coordinates `params`. The grid is that of the values.

        A fit of the model does not converge if more than a tenth of its draws lie outside the range of the latent.
        """
        response = _Response(self)
        return SurrogateModel(response, response.checked(params, self.columns))

    def term(self, params: Parameter | Iterable[Parameter], on: On = None) -> Term:
        """The variance, as independent errors, carried into the comparison's space like those of the data.

        Args:
            params: The same as were given to `model`.
            on: The comparison, its data set, or a list of them, that the term covers. By default its whole constraint.
        """
        response = _Response(self)
        return Term(_Spread(response), response.checked(params, self.columns), "diag", on, name="local-linear emulator")

    def record(self) -> Record:
        self._require_fitted()
        fit = {"count": self.count, "widens": self.widens, **{name: getattr(self, name) for name in _ARRAYS}}
        return {"settings": {"mode": self.mode, "neighbours": self.neighbours}, "columns": self.columns, "fit": fit}

    def _restore(self, record: Record) -> None:
        self._hold(**{name: torch.tensor(as_numpy(record["fit"][name])) for name in _ARRAYS})
        self.count = record["fit"]["count"]
        self.widens = record["fit"].get("widens", False)
        self.columns = record["columns"]

    def _restore_version_1(self, state: StateDict) -> bool:
        """It had the arrays but not the number of neighbours, which the same validation finds again."""
        if set(state) == set(_ARRAYS):
            with self._refitting():
                self._hold(**{name: values.detach().clone() for name, values in state.items()})
                self.widens = False
                self._validate()
        return not state or set(state) == set(_ARRAYS)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}, neighbours={self.count or self.neighbours}"

    def _hold(self, values: Tensor, **constants: Tensor) -> None:
        if hasattr(self, "values"):
            del self.values
        if values.requires_grad:
            constants["values"] = values
        else:
            self.values = nn.Parameter(values)
        for name, tensor in constants.items():
            self.register_buffer(name, tensor, persistent=False)

    def _apply_at(self, targets: ArrayLike, fn: Callable[[Tensor], Tensor]) -> Tensor:
        self._require_fitted()
        at = real_tensor(in_order(targets, self.columns, "The targets' frame"), "The targets").to(self.latent)
        d = len(self.centre)
        at = at[..., None] if d == 1 and (at.ndim < 2 or at.shape[-1] != 1) else at
        if at.shape[-1:] != (d,):
            raise InputError(f"Targets need {d} coordinates along their last axis, and have shape {(*at.shape,)}.")
        chunks = ((at - self.centre) / self.scale).reshape(-1, d).split(self._chunk())
        return torch.cat([fn(chunk) for chunk in chunks]).reshape((*at.shape[:-1], *self.values.shape[1:]))

    def _chunk(self) -> int:
        return max(1, _ELEMENTS // self.latent.numel())

    def _mean(self, at: Tensor) -> Tensor:
        return self._smoother(at, self.count) @ self.values.reshape(len(self.values), -1)

    def _variance(self, at: Tensor) -> Tensor:
        squares = (self.latent[self.held_out] - at[:, None]).square().sum(-1)
        in_window = self.count * len(self.held_out) // len(self.latent)
        weight = _window(squares, min(len(self.held_out), max(_FEWEST_ERRORS, in_window)))
        variance = (1 + self._smoother(at, self.count).square().sum(1, keepdim=True)) * (weight @ self.errors)
        freedom = (1 / weight.square().sum(1, keepdim=True)).clamp(min=_LEAST_FREEDOM)
        return variance * freedom / (freedom - 2) if self.widens else variance

    def _smoother(self, at: Tensor, count: int, without: Tensor | None = None) -> Tensor:
        """The coefficients, (targets, n), with which the values enter the prediction."""
        offset = self.latent - at[:, None]
        squares = offset.square().sum(-1)
        weight = _window(squares if without is None else squares.masked_fill(without, torch.inf), count)
        if self.mode == "constant":
            return weight
        mean = weight[:, None] @ offset
        centred = offset - mean
        covariance = (weight[..., None] * centred).mT @ centred
        eps = torch.finfo(at.dtype).eps
        ridge = max(_RIDGE, 100 * eps) * (weight * squares).sum(1) + eps**2
        eye = torch.eye(at.shape[1], dtype=at.dtype, device=at.device)
        tilt = torch.linalg.solve_ex(covariance + ridge[:, None, None] * eye, mean.mT).result  # which never waits
        return weight * (1 - centred @ tilt)[..., 0]

    def _left_out(self, count: int, sites: Tensor) -> tuple[Tensor, Tensor]:
        """The squared errors and the leverages of the held-out points, each predicted without the rows at its site."""
        y = self.values.reshape(len(self.values), -1)
        squares = []
        leverages = []
        for rows in self.held_out.split(self._chunk()):
            smoother = self._smoother(self.latent[rows], count, sites[rows, None] == sites)
            squares.append((smoother @ y - y[rows]).square())
            leverages.append(smoother.square().sum(1, keepdim=True))
        return torch.cat(squares), torch.cat(leverages)


class _Response(Surrogate):
    """A copy of a fit as it now is, on rows of coordinates."""

    def __init__(self, fitted: LocalLinear) -> None:
        fit = freeze(LocalLinear.from_record(fitted.record()))
        super().__init__(fit.centre + fit.scale * fit.latent, fit.values[0].numel())
        self.fit = fit
        self.work_per_row = 4 * fit.latent.numel()

    def mean(self, theta: Tensor) -> Tensor:
        return as_tensor(self.fit.predict(theta)).reshape(len(theta), self.size)

    def variance(self, theta: Tensor) -> Tensor:
        return as_tensor(self.fit.var(theta)).reshape(len(theta), self.size)


class _Spread(nn.Module):
    def __init__(self, response: _Response) -> None:
        super().__init__()
        self.response = response

    def forward(self, context: Context, *theta: Tensor) -> Tensor:
        self.response.require_size(len(context))
        point = torch.cat([value.reshape(-1) for value in theta])
        variance = self.response.variance(point.to(self.response.lower)[None])[0].to(point)
        return variance.clamp(torch.finfo(variance.dtype).tiny).sqrt() * context.slope.abs()


def _window(squares: Tensor, count: int) -> Tensor:
    """Normalised Gaussian weights. The mean over neighbours, unlike the distance to the last, is nearly smooth."""
    mean_square = squares.topk(count, largest=False).values.mean(1, keepdim=True) + torch.finfo(squares.dtype).eps ** 2
    return torch.softmax(-2 * squares / mean_square, 1)
