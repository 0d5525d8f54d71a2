"""Runs a Pyro model as its author wrote it, with values of our choosing at its latent sites."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeAlias

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from torchcal.arrays import device_of
from torchcal.copies import copied
from torchcal.errors import InputError
from torchcal.internals import is_mapped, tree_flatten
from torchcal.modes import default_dtype, exclusive, unvalidated
from torchcal.parameters.supports import innermost

Site: TypeAlias = Any  # Pyro's message, a dict
Choose: TypeAlias = Callable[[Site], Tensor | None]  # None leaves the site to be drawn, or enumerated


class Runner:
    """Calling it runs the model once, and gives its sample sites. Pyro's global state is left as it was."""

    def __init__(self, model: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self.model = model
        self.args = tuple(args)
        self.kwargs = dict(kwargs)
        self.device = device_of(*tree_flatten((self.args, self.kwargs))[0])
        self.params: dict[str, Tensor] = {}  # the values at which `pyro.param` sites are held
        self.fills_arrays = False  # whether it writes varying values into arrays that it makes

    def __call__(self, choose: Choose, enumerate_from: int | None = None) -> dict[str, Site]:
        """`enumerate_from` is the first dimension, counted from the right, that no site uses."""
        with isolated(), ExitStack() as handlers:
            tracer = handlers.enter_context(poutine.trace(param_only=False))
            if enumerate_from is not None:
                handlers.enter_context(poutine.enum(first_available_dim=enumerate_from))
            self.run(choose)
        return sample_sites(tracer.trace)

    def run(self, choose: Choose) -> None:
        """Under whatever handlers are active."""
        arrays = _MappedArrays()

        def watched(site: Site) -> Tensor | None:
            if (value := choose(site)) is not None and is_mapped(value):
                arrays.like = value
            return value

        args = copied(self.args)
        kwargs = copied(self.kwargs)
        # So that a prior such as Gamma(2.0, 1.0) is made where the data are.
        placing = nullcontext() if self.device.type == "cpu" else self.device
        with placing, own_param_store(), _Chooser(watched, self.params), arrays if self.fills_arrays else nullcontext():
            self.model(*args, **kwargs)


@contextmanager
def isolated() -> Iterator[None]:
    """In float64, without the checks that would raise for one bad row, and unseen by the caller's handlers."""
    with (
        exclusive(),
        default_dtype(torch.float64),
        unvalidated(),
        pyro.validation_enabled(False),
        poutine.block(),
        _Accommodating(),
    ):
        yield


@contextmanager
def own_param_store() -> Iterator[None]:
    """What Pyro's global store gains in this block is forgotten afterwards."""
    with exclusive(), (store := pyro.get_param_store()).scope(store.get_state()):
        yield


def sample_sites(trace: poutine.Trace) -> dict[str, Site]:
    """Without the plates, which Pyro also records as such."""
    sites = trace.nodes.items()
    return {name: site for name, site in sites if site["type"] == "sample" and not site_is_subsample(site)}


def is_discrete(site: Site) -> bool:
    try:
        return bool(site["fn"].has_enumerate_support or site["fn"].support.is_discrete)
    except (NotImplementedError, AttributeError):  # it declares no support
        return False


def is_computed(site: Site) -> bool:
    """Whether it is a `pyro.deterministic`, or a site that a reparametriser has replaced by others."""
    return isinstance(innermost(site["fn"]), Delta)


class _Chooser(Messenger):
    def __init__(self, choose: Choose, params: dict[str, Tensor]) -> None:
        super().__init__()
        self.choose = choose
        self.params = params

    def _pyro_sample(self, site: Site) -> None:
        name = site["name"]
        if site_is_subsample(site):
            plate = site["fn"]
            if site["value"] is None and plate.subsample_size is not None and plate.subsample_size < plate.size:
                raise InputError(f"The plate {name!r} takes a random subsample. Leave out its subsample_size.")
        elif not isinstance(site["fn"], Distribution):
            raise InputError(f"The site {name!r} has {site['fn']!r}, which is not a torch or Pyro distribution.")
        elif site["value"] is None and not is_computed(site):
            site["value"] = self.choose(site)
        elif site["value"] is not None and not isinstance(site["value"], Tensor):
            site["value"] = torch.as_tensor(np.array(site["value"]))

    def _pyro_param(self, site: Site) -> None:
        name = site["name"]
        if name not in self.params:
            self.params[name] = site["fn"](*site["args"], **site["kwargs"]).detach().to(torch.float64)
        site["value"] = self.params[name]


class _Accommodating(TorchFunctionMode):
    """Changes the few operations that would keep ordinary Pyro code from running exactly, in a batch."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]  # which vmap forbids
            return args[0].detach()
        if func is torch.linalg.cholesky:  # which raises for all rows if one fails
            factor, failure = torch.linalg.cholesky_ex(*args, **kwargs)
            return factor.masked_fill((failure != 0)[..., None, None], torch.nan)
        if func is torch.binomial and len(args) == 2:  # which warns if vmap maps the probabilities alone
            return func(args[0].double() + 0 * args[1], args[1].double())
        if func is Tensor.float and args[0].dtype == torch.float64:
            return args[0]
        # Data are usually float32. Beside a float64 value they would either raise, or round the result.
        dtypes = {value.dtype for value in (*args, *kwargs.values()) if isinstance(value, Tensor)}
        dtypes |= {item.dtype for value in args if type(value) in (list, tuple) for item in value if _is_tensor(item)}
        if torch.float32 in dtypes and (torch.float64 in dtypes or func is torch.broadcast_tensors):
            kept = int(_writes_in_place(func))
            args = (*args[:kept], *map(_widened, args[kept:]))
            kwargs = {name: value if name == "out" else _widened(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


class _MappedArrays(TorchFunctionMode):
    """Gives each row of a batch its own copy of a new array, since vmap cannot write rows into a shared one."""

    like: Tensor | None = None  # any value that vmap maps over

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        result = func(*args, **kwargs or {})
        if self.like is not None and func in (torch.zeros, torch.ones, torch.empty) and result.is_floating_point():
            return result + self.like.new_zeros(result.shape)
        return result


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _widened(value: object) -> object:
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    return value.double() if isinstance(value, Tensor) and value.dtype == torch.float32 else value


def _writes_in_place(func: Callable[..., object]) -> bool:
    name = getattr(func, "__name__", "")
    return name in ("__setitem__", "__set__") or name.startswith("__i") or (name[-1:] == "_" and name[-2:] != "__")
