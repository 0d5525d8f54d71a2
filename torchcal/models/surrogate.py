"""A response learnt from a simulator's runs, as a Model that knows where those runs end."""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import UserData, freeze, hold
from torchcal.errors import AccuracyWarning, InputError
from torchcal.execution import Setup
from torchcal.execution.compiled import Compiled
from torchcal.internals import Float64Buffers, plain_values
from torchcal.models import Member, Model, Predictor
from torchcal.parameters import Gather, Parameter, as_parameters
from torchcal.parameters.layout import element_names

_MARGIN = 0.05  # of the design's range, on each side, that still counts as inside it
_SHARE_OUTSIDE = 0.1  # of a posterior's draws


class Surrogate(Float64Buffers):
    """`size` outputs as a function of θ, learnt at the rows of `design`. A subclass gives `mean` and `work_per_row`.

    It computes in float64 whatever a problem's dtype, since its sums cancel too many digits for less.
    """

    lower: Tensor
    upper: Tensor
    work_per_row: int

    def __init__(self, design: Tensor, size: int) -> None:
        super().__init__()
        lower, upper = design.aminmax(dim=0)
        self.size = size
        hold(self, lower=lower - _MARGIN * (upper - lower), upper=upper + _MARGIN * (upper - lower))

    def mean(self, theta: Tensor) -> Tensor:
        """(rows, size) from (rows, ndim)."""
        raise NotImplementedError

    def outside(self, theta: Tensor, names: Sequence[str], tolerated: float) -> list[str]:
        """A complaint, if more than the `tolerated` share of the rows of θ lie outside the design."""
        beyond = (theta < self.lower) | (theta > self.upper)
        if not len(theta) or (share := plain_values(beyond.any(1)).mean()) <= tolerated:
            return []
        worst = int(np.argmax([plain_values(column).sum() for column in beyond.unbind(1)]))
        return [
            f"{share:.0%} of the points lie outside the emulator's design, mostly in {names[worst]}. "
            "Add runs there, or bound the parameters to the design."
        ]

    def warn_outside(self, theta: Tensor, names: Sequence[str]) -> None:
        for message in self.outside(theta, names, 0):
            warnings.warn(message, AccuracyWarning, stacklevel=2)

    def require_size(self, size: int) -> None:
        if size != self.size:
            raise _wrong_size(self.size, size)

    def checked(self, params: Parameter | Iterable[Parameter], columns: list[str] | None) -> list[Parameter]:
        """`columns` are the design's names, if it had any."""
        params = as_parameters(params)
        if len(names := _names(params)) != len(self.lower):
            raise InputError(f"The design has {len(self.lower)} columns, but the parameters are {names}.")
        if columns and names != columns and set(names) == set(columns):
            raise InputError(f"The design has the columns {columns}. List the parameters in that order, not {names}.")
        return params


class SurrogateModel(Model):
    """Some `outputs` of a response, by default all. It has its own copy, which a later fit does not change."""

    def __init__(self, response: Surrogate, params: list[Parameter], outputs: slice = slice(None)) -> None:
        super().__init__(None, params)
        self.response = freeze(copy.deepcopy(response))
        self.outputs = outputs

    def bind(self, x: UserData, meta: Mapping[str, UserData] | None = None) -> Predictor:
        if (size := len(range(self.response.size)[self.outputs])) != len(x):
            raise _wrong_size(size, len(x))
        return _Predictor(self.response, self.params, self.outputs)

    def __repr__(self) -> str:
        return f"emulator({', '.join(p.name for p in self.params)})"


class _Predictor(Predictor):
    def __init__(self, response: Surrogate, params: list[Parameter], outputs: slice) -> None:
        super().__init__(params)
        self.response = response
        self.outputs = outputs

    def rows(self, values: Sequence[Tensor], mapped: bool) -> Tensor:
        theta = _joined(values).to(self.response.lower)
        self.response.warn_outside(theta, _names(self.params))
        return self.response.mean(theta)[:, self.outputs].to(values[0])

    def kind(self) -> object:
        return self.response

    @classmethod
    def stack(cls, members: Sequence[Member], setup: Setup) -> nn.Module:
        return _Compiled(members[0].predictor, len(members), setup)


class _Compiled(Compiled):
    """A sampler strays outside the design on its way, so only its final draws are checked."""

    def __init__(self, predictor: _Predictor, copies: int, setup: Setup) -> None:
        super().__init__()
        self.response = copy.deepcopy(predictor.response)
        self.outputs = predictor.outputs
        self.copies = copies
        self.names = _names(predictor.params)
        self.gather = Gather(setup.layout, [predictor.params])
        self.call_count = 1
        self.work_per_row = self.response.work_per_row

    def forward(self, theta: Tensor) -> Tensor:
        mean = self.response.mean(_joined(self.gather(theta)).to(self.response.lower))
        return mean[:, self.outputs].to(theta).repeat(1, self.copies)

    def verify(self, theta: Tensor) -> list[str]:
        return self.response.outside(_joined(self.gather(theta)), self.names, _SHARE_OUTSIDE)


def _wrong_size(outputs: int, points: int) -> InputError:
    return InputError(
        f"The emulator has {outputs} outputs, but is used on {points} points. It predicts only on the grid of its "
        "runs, so its term needs on= that comparison, and cannot be among the terms= of grid_draws. "
        "To share the outputs among data sets, use Emulator.constraint."
    )


def _joined(values: Sequence[Tensor]) -> Tensor:
    return torch.cat([value.unsqueeze(1).flatten(1) for value in values], 1)


def _names(params: Sequence[Parameter]) -> list[str]:
    return [name for p in params for name in element_names(p.name, p.shape)]
