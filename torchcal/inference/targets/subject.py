"""What the samplers need to know of whatever is fitted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.parameters import Parameter
from torchcal.parameters.centring import Centring, Frames
from torchcal.parameters.layout import element_names
from torchcal.seeds import Seed


class Reported(NamedTuple):
    """What a posterior holds besides θ. The first two have a leading axis over draws."""

    derived: dict[str, np.ndarray]
    predictive: dict[str, np.ndarray]  # new data, for every so many of the draws
    observed: dict[str, np.ndarray]


class Angles(NamedTuple):
    """The columns of z that each stand for one turn of a circle, and the z that is halfway round from the cut."""

    columns: np.ndarray
    middles: np.ndarray


class Subject(ABC):
    """A posterior density of unconstrained coordinates z, which map to the values θ that users see.

    θ may have more columns than z, as a simplex has. All methods take rows.
    """

    shapes: dict[str, tuple[int, ...]]  # of the parameters, in the order of θ's columns
    labels: Mapping[Parameter, str] = {}
    ndim: int  # of z
    like: Tensor  # has the device and the dtype
    bounds: np.ndarray  # (columns of θ, 2), which are equal for one that cannot vary
    shaped: np.ndarray  # for each column of θ, whether its bounds only follow from a support such as a simplex
    circular: np.ndarray  # and whether they are the two ends of one turn
    chunk_rows: int  # how many are best evaluated at once
    work: float  # about how many numbers one row's evaluation goes through
    overhead: float = 1e-3  # about how many seconds of a gradient go on Python, whatever the rows
    differentiable: bool
    has_slow_calls = False  # of a black box
    is_looped: bool = False  # whether some of it runs one row at a time
    has_solvers: bool = False  # that can give up
    can_draw: bool  # from the prior
    centrable: np.ndarray  # for each column of z, whether a `Centring` is worth learning for it
    angles: Angles
    joint_columns: np.ndarray  # of z: those under a prior of several at once, independent of the rest
    notes: Sequence[str] = ()

    @cached_property
    def names(self) -> list[str]:
        """One for each column of θ."""
        return [element for name, shape in self.shapes.items() for element in element_names(name, shape)]

    @abstractmethod
    def coordinate_names(self) -> list[str]:
        """The parameter that each column of z moves."""

    @abstractmethod
    def log_densities(self, z: Tensor, centring: Centring, jacobian: bool = True) -> tuple[Tensor, Tensor]:
        """The log prior and the log likelihood. They are −inf where the density is zero, and NaN where unknown."""

    def log_prior(self, z: Tensor, centring: Centring) -> Tensor:
        return self.log_densities(z, centring)[0]

    @abstractmethod
    def constrain(self, z: Tensor, centring: Centring) -> Tensor:
        """θ"""

    @abstractmethod
    def frames(self, theta: Tensor) -> Frames:
        """The way back, which a centring completes."""

    @abstractmethod
    def draw(self, n: int, seed: Seed, centring: Centring) -> Tensor:
        """z from the prior."""

    @abstractmethod
    def guesses(self, noise: Tensor) -> Tensor:
        """Starts for when the prior gives none, from unit normal noise."""

    @abstractmethod
    def program(self) -> tuple[Callable[..., object], Sequence[object], Mapping[str, object]]:
        """As a Pyro model, with its arguments."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of the names and the data. A model is known only by its values: see `identity`."""

    @abstractmethod
    def why_undefined(self, theta: Tensor) -> str:
        """In whole sentences, why the density is not finite at these rows."""

    @abstractmethod
    def reported(self, theta: Tensor, seed: Seed) -> Reported:
        """At the final draws, of shape (chain, draw, column)."""

    def is_outside(self, theta: Tensor) -> Tensor:
        """Which of some rows with a density of NaN are known to lie outside the model's domain."""
        return torch.zeros_like(theta[:, 0], dtype=torch.bool)

    def why_solver_fails(self, theta: Tensor) -> str | None:
        """In whole sentences, if a numerical solver gives up at any of these rows."""
        return None

    def refuse_singular(self, theta: Tensor) -> None:  # noqa: B027
        """Raises if the density is finite at these rows only by the luck of rounding."""

    def verify(self, theta: Tensor) -> list[str]:
        """What is wrong with the accuracy of numerical solvers."""
        return []
