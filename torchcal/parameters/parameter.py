"""A named unknown."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import Distribution

from torchcal.arrays import StateDict, as_tensor, refer
from torchcal.errors import InputError
from torchcal.parameters.bijection import Bijection, Extent
from torchcal.parameters.families import Family, Marginals, as_family, is_frozen
from torchcal.parameters.joint import Joint, LogOf, PriorLike, prior_block
from torchcal.parameters.screening import refuse_coarse_arguments, refuse_held_values, refuse_swapped_arguments
from torchcal.parameters.structured import OntoSupport, Structured, is_structured

Value = TypeVar("Value")


class Parameter(nn.Module):
    """An unknown of a model, term or likelihood. To share one, use the same object.

    It holds one unconstrained `nn.Parameter`, `raw`, which any optimiser may move. A state dict has its `value`,
    which means the same under any prior. The prior, the bounds and the shape cannot be changed afterwards.

    Args:
        name: Its name in results and in state dicts.
        prior: A torch or Pyro distribution, or a frozen SciPy one. With neither a prior nor finite bounds, a joint
            prior must cover it in the `Problem`. With `given`, a function from their values to a torch or Pyro
            distribution.
        bounds: (lower, upper), each a number or an array. They truncate the prior; alone they mean a uniform one.
        shape: That of its value. The prior and the bounds broadcast to it.
        value: The held value to start at, by default the prior's median.
        given: The hyperparameters on which its prior depends. They join any problem that this one is part of.

    Example:
        ```python
        slope = tc.Parameter("slope", stats.norm(0, 5), bounds=(0, None))
        effects = tc.Parameter("effects", lambda mu, tau: dist.Normal(mu, tau), given=[mu, tau], shape=85)
        ```
    """

    prior: PriorLike | Callable[..., Distribution] | None
    given: "tuple[Parameter, ...]"
    bounds: tuple[np.ndarray, np.ndarray]
    shape: torch.Size
    block: Marginals | Joint | Structured | None
    is_auto_named = False  # if so, a problem may number it to tell it from a namesake

    def __init__(
        self,
        name: str,
        prior: PriorLike | Callable[..., Distribution] | None = None,
        bounds: tuple[ArrayLike | None, ArrayLike | None] = (-np.inf, np.inf),
        shape: int | tuple[int, ...] = (),
        value: ArrayLike | None = None,
        given: "Parameter | Iterable[Parameter]" = (),
    ) -> None:
        super().__init__()
        if not isinstance(name, str) or not name:
            raise InputError(f"A Parameter's first argument is its name, a string, not {name!r}.")
        self.name = name
        refer(self, prior=prior, shape=torch.Size(np.atleast_1d(shape).tolist()))
        refuse_held_values(prior, repr(name))
        if type(prior) in (tuple, list):  # as `tc.fit` takes them
            raise InputError(f"The prior of {name!r} is {prior!r}. For a uniform prior, write bounds={prior!r}.")
        refuse_held_values(bounds, repr(name))
        refer(self, bounds=self._checked(bounds), given=tuple(as_parameters(given)))
        refer(self, block=(block := self._block()))
        self.extent = block.extent() if block else Extent.from_bounds(*(edge.ravel() for edge in self.bounds))
        refuse_coarse_arguments(prior, lambda: self.extent, repr(name))
        self.bijection: Bijection | OntoSupport
        if isinstance(block, Structured) and not block.is_interval:
            self.bijection = OntoSupport(block)
            self.raw = nn.Parameter(torch.zeros(block.placement.free_shape, dtype=torch.float64))
        else:
            self.bijection = Bijection(self.extent)
            self.raw = nn.Parameter(torch.zeros(self.shape, dtype=torch.float64))
        self.assign(self.extent.median.reshape(self.shape) if value is None else value)
        self.register_state_dict_post_hook(_save_value)
        self.register_load_state_dict_pre_hook(_load_value)

    def _block(self) -> Marginals | Joint | Structured | None:
        prior = self.prior
        owner = repr(self.name)
        lower, upper = self.bounds
        if self.given and (isinstance(prior, Distribution) or is_frozen(prior) or not callable(prior)):
            raise InputError(
                f"With given=, the prior of {owner} is a function of those values, such as "
                "lambda mu, tau: dist.Normal(mu, tau)."
            )
        if self.given and callable(prior):
            refuse_swapped_arguments(prior, [p.name for p in self.given], owner)
        if self.given or is_structured(prior):
            typical = [as_tensor(p.extent.median).reshape(p.shape) for p in self.given]
            return Structured(cast(Distribution, prior), typical, self.bounds, owner)
        if prior is not None:
            return prior_block(cast(PriorLike, prior), lower, upper, owner)
        if np.isfinite(self.bounds).all():
            return Marginals(Family("uniform", (lower, upper - lower)), lower, upper, owner)
        return None

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("prior", "bounds", "shape", "given"):
            # Problems and solvers that were built on it would go on with the old one.
            raise InputError(f"The {name} of {self.name!r} cannot be changed. Make a new Parameter with that {name}.")
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def _checked(self, bounds: tuple[ArrayLike | None, ArrayLike | None]) -> tuple[np.ndarray, np.ndarray]:
        try:
            lower, upper = (
                np.full(self.shape, far if edge is None else edge, dtype=float)
                for edge, far in zip(bounds, (-np.inf, np.inf), strict=True)
            )
            if (lower < upper).all():
                return lower, upper
        except (TypeError, ValueError):
            pass
        raise InputError(f"The bounds of {self.name!r} must be (lower, upper) with lower < upper, not {bounds!r}.")

    @property
    def value(self) -> Tensor:
        """The held value, differentiable in `raw`."""
        return self.bijection(self.raw.reshape(-1))[0].reshape(self.shape)

    def forward(self) -> Tensor:
        return self.value

    @torch.no_grad()
    def assign(self, value: ArrayLike) -> None:
        """Sets the held `value`, which broadcasts to the parameter's shape and lies within its bounds."""
        self.raw.copy_(_unconstrained(self, value))

    def describe_prior(self) -> str:
        """The prior and its bounds, as a problem's summary shows them."""
        lower, upper = self.bounds
        within = f" on ({lower.min():g}, {upper.max():g})" if np.isfinite(self.bounds).any() else ""
        if self.prior is None:
            return ("uniform" if self.block else "no prior") + within
        if isinstance(self.block, Structured) and self.given:
            return f"{self.block.family} given {', '.join(p.name for p in self.given)}{within}"
        return describe(cast(PriorLike, self.prior)) + within

    def __repr__(self) -> str:
        shape = f", shape={tuple(self.shape)}" if self.shape else ""
        return f"Parameter({self.name!r}, {self.describe_prior()}{shape})"


def _unconstrained(parameter: Parameter, value: ArrayLike) -> Tensor:
    bijection = parameter.bijection
    flat = as_tensor(value, parameter.raw).expand(parameter.shape).reshape(-1)
    is_inside = (flat >= bijection.lower) & (flat <= bijection.upper) & flat.isfinite()
    if not (is_inside | (bijection.lower == bijection.upper)).all() or (raw := bijection.inverse(flat)).isnan().any():
        raise InputError(f"The value {value!s} of {parameter.name!r} is outside its bounds or its prior's support.")
    return raw.reshape(parameter.raw.shape)


def _save_value(parameter: Parameter, state: StateDict, prefix: str, _: object) -> None:
    del state[prefix + "raw"]
    state[prefix + "value"] = parameter.value.detach()


@torch.no_grad()
def _load_value(parameter: Parameter, state: StateDict, prefix: str, *_: object) -> None:
    """Version 1 has `raw` itself, which is left to load as it is."""
    if (value := state.pop(prefix + "value", None)) is None:
        return
    if value.shape != parameter.shape:
        raise InputError(f"{parameter.name!r} has shape {tuple(parameter.shape)}, and was saved as {(*value.shape,)}.")
    is_held = torch.equal(value.to(parameter.raw), parameter.value)  # the way there and back could lose a digit
    state[prefix + "raw"] = parameter.raw.detach() if is_held else _unconstrained(parameter, value)


def describe(prior: PriorLike) -> str:
    if isinstance(prior, LogOf):
        return f"log of {describe(prior.prior)}"
    return str(as_family(prior, "a parameter") or type(prior).__name__)


class Held(nn.Module):
    """Some parameters in order, as submodules named after them or by their `labels`."""

    def __init__(self, params: Sequence[Parameter], labels: Mapping[Parameter, str] | None = None) -> None:
        super().__init__()
        self.params = tuple(params)
        self._keys: dict[Parameter, str] = {}
        for parameter in unique(params):
            key = (parameter.name if labels is None else labels[parameter]).replace(".", "%2E")
            while hasattr(self, key):  # a namesake, or a name such as "train" that every module has
                key += "_"
            self.add_module(key, parameter)
            self._keys[parameter] = key
        self.register_load_state_dict_pre_hook(Held._name_positions)

    def _name_positions(self, state: StateDict, prefix: str, *_: object) -> None:
        """Version 1 knew a parameter by its position."""
        for position, parameter in enumerate(self.params):
            if (old := f"{prefix}{position}.raw") in state:
                state[f"{prefix}{self._keys[parameter]}.raw"] = state.pop(old)


class HasParams(Protocol):
    @property
    def params(self) -> list[Parameter]: ...


class Parametric(nn.Module):
    """A module whose function takes one value for each of `params`, in order."""

    def __init__(self, params: Parameter | Iterable[Parameter] = ()) -> None:
        super().__init__()
        if isinstance(params, Mapping | set | frozenset):
            raise InputError(
                f"Give the parameters as a list, in the order of the function's arguments, and not as a "
                f"{type(params).__name__}."
            )
        self.held = Held(as_parameters(params))
        # Parameters read as logarithms without the user having said so. A Problem checks that they can be negative.
        self.assumed_log: list[Parameter] = []

    @property
    def params(self) -> list[Parameter]:
        return list(self.held.params)

    def or_held(self, values: tuple[Value, ...]) -> tuple[Value | Tensor, ...]:
        """`values`, or the held ones if there are none."""
        if not values:
            return tuple(p.value for p in self.params)
        if len(values) != len(self.params):
            names = ", ".join(p.name for p in self.params)
            raise InputError(f"Expected {len(self.params)} values ({names}), got {len(values)}.")
        return values


def as_parameters(params: Parameter | Iterable[Parameter]) -> list[Parameter]:
    listed = list(params) if isinstance(params, Iterable) and not isinstance(params, str) else [params]
    for item in listed:
        if not isinstance(item, Parameter):
            raise InputError(f"Expected a tc.Parameter, got {item!r}. Write a fixed value into the function itself.")
    return listed  # type: ignore[return-value]


def unique(*groups: Iterable[Parameter]) -> list[Parameter]:
    """Each parameter once, in order of first appearance."""
    return list(dict.fromkeys(p for group in groups for p in group))


def ancestors_first(params: Iterable[Parameter]) -> list[Parameter]:
    """These and all that they are given, each after those that it is given."""
    ordered: dict[Parameter, None] = {}
    waiting = list(params)[::-1]
    while waiting:
        if missing := [p for p in waiting[-1].given if p not in ordered]:
            waiting += missing[::-1]
        else:
            ordered[waiting.pop()] = None
    return list(ordered)
