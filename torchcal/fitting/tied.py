"""Functions whose value at one x depends on the others, as under `odeint`, `cumsum` or `t - t[0]`."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import Array, ArrayLike, UserData, as_numpy, hold
from torchcal.errors import InputError
from torchcal.models import Model, Predictor

_ROUNDING = 1e-9  # of the largest value
_SOLVER_ERROR = 1e-4  # of the largest value, since an adaptive solver's steps follow the grid


def is_tied(model: Model, x: np.ndarray, rows: list[np.ndarray]) -> bool:
    """Whether half the points get other values without the rest, at these `rows` of each parameter."""
    whole = as_numpy(model(x, *rows))
    try:
        halves = [slice(first, None, 2) for first in range(min(2, len(x)))]
        return not all(_is_close(as_numpy(model(x[half], *rows)), whole[:, half], _ROUNDING) for half in halves)
    except (InputError, ValueError):  # as when it closes over an array with an entry for each point
        return True


class TiedModel(Model):
    """Always calls its function on all of the data's `x`, with any new points sorted in among them.

    `build` makes a model of a function, and `rows` are values at which to check that new points change nothing.
    """

    def __init__(
        self, curve: nn.Module, build: Callable[[nn.Module], Model], x: np.ndarray, rows: list[np.ndarray]
    ) -> None:
        super().__init__(None, build(curve).params)
        self.curve = curve
        self.build = build
        self.x = x
        self.rows = rows

    def bind(self, x: UserData, meta: Mapping[str, UserData] | None = None) -> Predictor:
        points = as_numpy(x)
        if (places := _places(points, self.x)) is not None:
            return self._picking(self.x, places).bind(x, meta)
        grid = np.union1d(self.x, points)[:: -1 if self.x.flat[0] > self.x.flat[-1] else 1]
        if self.x.ndim > 1 or not self._keeps_its_values(grid):
            raise InputError(
                "The function's value at one x depends on the others, and more points would change the fitted curve. "
                "Predict at the data's own x, or write the function so that each x stands alone."
            )
        return self._picking(grid, _places(points, grid)).bind(x, meta)

    def _picking(self, grid: np.ndarray, places: ArrayLike | None) -> Model:
        return self.build(_Picked(self.curve, grid, np.asarray(places)))

    def _keeps_its_values(self, grid: np.ndarray) -> bool:
        before = self.build(self.curve)(self.x, *self.rows)
        try:
            after = self._picking(grid, _places(self.x, grid))(self.x, *self.rows)
        except (InputError, ValueError):
            return False
        return _is_close(as_numpy(after), as_numpy(before), _SOLVER_ERROR)

    def __repr__(self) -> str:
        return repr(self.build(self.curve))


class _Picked(nn.Module):
    grid: Tensor
    places: Tensor

    def __init__(self, curve: nn.Module, grid: np.ndarray, places: np.ndarray) -> None:
        super().__init__()
        self.curve = curve
        hold(self, grid=grid, places=places)

    def forward(self, x: Array, *values: ArrayLike) -> Array:
        if isinstance(x, Tensor):
            return torch.as_tensor(self.curve(self.grid.clone(), *values))[self.places]
        return np.asarray(self.curve(as_numpy(self.grid).copy(), *values))[..., as_numpy(self.places)]


def _places(points: np.ndarray, grid: np.ndarray) -> list[int] | None:
    """Of each point in the `grid`, if it has them all. Repeats are taken in turn while they last."""
    waiting: dict[bytes, list[int]] = {}
    for place in reversed(range(len(grid))):
        waiting.setdefault((grid[place] + 0.0).tobytes(), []).append(place)
    found = [waiting.get((point + 0.0).tobytes()) for point in points.astype(float)]
    if not all(found):
        return None
    return [places.pop() if len(places) > 1 else places[0] for places in found if places]


def _is_close(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    size = np.nan_to_num(abs(expected), posinf=0).max(-1, keepdims=True)
    return found.shape == expected.shape and np.isclose(found, expected, 0, tolerance * size, equal_nan=True).all()
