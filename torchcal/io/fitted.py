"""What every fitted module shares: its place, its file and its state dict."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import StateDict, as_numpy, device_for_float64, device_of, freeze, hold
from torchcal.devices import has_float64
from torchcal.errors import InputError
from torchcal.io.savable import FORMAT, Record, Savable
from torchcal.verdict import Judged, Verdict

_EXTRA = "_extra_state"  # the key under which torch keeps `get_extra_state`


class Fitted(nn.Module, Savable, Judged):
    """A module whose parameters, and the shapes of them, come from a fit.

    Its state dict holds the whole `record`, so it loads into any instance of the class, fitted or not.
    A subclass sets its settings in `_configure`, and all that is fitted within `_refitting`.
    """

    UNFITTED: ClassVar[str]  # the message for use before a fit, with {} for the class
    placement: Tensor  # empty; it has the device and the dtype that the module has been given

    def __init__(self) -> None:
        super().__init__()
        hold(self, placement=np.empty(0))
        self.is_fitted = False
        self.register_load_state_dict_pre_hook(Fitted._rebuild)

    def _configure(self, **settings: Any) -> None:  # noqa: ANN401
        """Takes the constructor's arguments."""

    def _restore(self, record: Record) -> None:
        """Takes all that is fitted from a `record`, on the CPU."""
        raise NotImplementedError

    def _restore_version_1(self, state: StateDict) -> bool:
        """Takes what a state dict of version 1 holds, and says whether it was one. Most had no entries at all."""
        return not state

    @property
    def verdict(self) -> Verdict:
        """Whether the fit can be trusted."""
        self._require_fitted()
        return Verdict()

    def _require_fitted(self) -> None:
        if not self.is_fitted:
            raise InputError(self.UNFITTED.format(type(self).__name__))

    def _follow(self, *data: object) -> torch.device:
        """Moves to the device of the `data`, if that is an accelerator, and says where to fit them.

        Fits need float64, so on a device that lacks it they run on the CPU.
        """
        device = device_of(*data, self.placement)
        self.to(device, self.placement.dtype if has_float64(device) else torch.float32)
        return device_for_float64(self.placement)

    @contextmanager
    def _refitting(self) -> Iterator[None]:
        """What is set in this block then moves to the module's place.

        A parameter that keeps its shape stays the same object, so an optimiser that holds it goes on working.
        """
        before = dict(self.named_parameters())
        is_frozen = self.is_fitted and not before
        yield
        self.is_fitted = True
        self.to(self.placement)
        if is_frozen:
            freeze(self)
        for name, new in list(self.named_parameters()):
            if (old := before.get(name)) is not None and old.shape == new.shape:
                old.data = new.data
                old.grad = None
                owner, _, leaf = name.rpartition(".")
                setattr(self.get_submodule(owner), leaf, old)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        model = cls(**record.get("settings", {}))
        with model._refitting():
            model._restore(record)
        return model

    def get_extra_state(self) -> Record | None:
        """In tensors and plain values, which `torch.load` reads without running code."""
        if not self.is_fitted:
            return None
        return {"kind": self.KIND, "format": FORMAT, "record": _with_arrays_as(_copied_tensor, self.record())}

    def set_extra_state(self, state: Record | None) -> None:
        """It is too late here: the parameters must have their shapes before torch loads them. See `_rebuild`."""

    def _rebuild(self, state: StateDict, prefix: str, metadata: Mapping[str, object], *_: object) -> None:
        if prefix + _EXTRA not in state:
            own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            # An empty dict on its own is more likely a mistake than an old file.
            if (own or prefix or metadata) and self._restore_version_1(own):
                state.update(self.state_dict(prefix=prefix))
        elif (extra := state[prefix + _EXTRA]) is not None:
            if extra["kind"] != self.KIND:
                raise InputError(f"This is the state of a {extra['kind']}, not of a {self.KIND}.")
            if extra["format"] > FORMAT:
                raise InputError(f"This state has format {extra['format']}, and this torchcal reads up to {FORMAT}.")
            record = _with_arrays_as(_copied_array, extra["record"])
            with self._refitting():
                self._configure(**record.get("settings", {}))
                self._restore(record)
            for name, parameter in self.named_parameters(prefix.removesuffix(".")):
                state.setdefault(name, parameter.detach())  # it was frozen in the source
        # Whatever is no parameter here has come with the record.
        for name, _buffer in self.named_buffers(prefix.removesuffix(".")):
            state.pop(name, None)


def _copied_tensor(array: Tensor | np.ndarray) -> Tensor:
    return torch.tensor(as_numpy(array))


def _copied_array(array: Tensor | np.ndarray) -> np.ndarray:
    values = as_numpy(array)
    return values.astype(float if values.dtype.kind == "f" else values.dtype)


def _with_arrays_as(convert: Callable[[Tensor | np.ndarray], object], record: Record) -> Record:
    def converted(value: object) -> object:
        if isinstance(value, Tensor | np.ndarray):
            return convert(value)
        if isinstance(value, dict):
            return _with_arrays_as(convert, value)
        if isinstance(value, list | tuple):
            return list(map(converted, value))
        return value.item() if isinstance(value, np.generic) else value

    return {key: converted(value) for key, value in record.items()}
