"""A sampler's state on disk: tensors and plain values, which load without running code."""

import io
import pickle
import time
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchcal.errors import InputError, TorchcalWarning, brief
from torchcal.inference.targets.identity import Witnesses, reproduces
from torchcal.inference.targets.ledger import Ledger
from torchcal.inference.targets.state import State
from torchcal.inference.targets.target import Target
from torchcal.io import PathLike, atomic_path, user_path
from torchcal.io.header import Format
from torchcal.parameters.centring import Centring

_AFRESH = "Delete it, or choose another place, to start afresh."
FORMAT = Format("checkpoint", 2, _AFRESH)
SECONDS_BETWEEN_WRITES = 10.0
_SHARE_FOR_WRITING = 0.05  # of a run's time, at most
_MAY_CHANGE = ("ess", "max_evaluations", "can_hand_over")  # they say only when to stop

SamplerState = TypeVar("SamplerState")
# Version 1 kept the attributes of each of a sampler's objects.
Attributes = dict[str, Any]


class Checkpoint:
    """Keeps the latest state that a sampler offers. Without a path it is idle.

    A state is made of dataclasses, named tuples, tuples, arrays and plain values, none of which may change in place.
    On leaving a `with` block, for whatever reason, the last one is written.
    """

    def __init__(self, path: PathLike | None = None) -> None:
        self.path = None if path is None else user_path(path)
        self.stored = _read(self.path) if self.path is not None and self.path.exists() else {}
        self.contents = self.stored  # of the file, as it is now
        self.pending: tuple[object, Ledger, Witnesses] | None = None
        self.due = 0.0
        self.is_frozen = False
        self.has_more_budget = False  # than the stored run had
        self.has_warned = False

    @property
    def resumed(self) -> bool:
        return bool(self.stored)

    def bind(self, target: Target, settings: Mapping[str, Any]) -> None:
        """Refuses a stored run that had other settings, or whose densities this target does not reproduce."""
        if self.path is None:
            return
        self.target = target
        self.header = {"settings": dict(settings), "problem": target.subject.fingerprint()}
        target.witnesses = Witnesses()
        if not self.stored:
            with atomic_path(self.path.with_name(f"{self.path.name}.trial")) as temporary:  # before any work is lost
                temporary.touch()
            self.path.with_name(f"{self.path.name}.trial").unlink()
            return
        self.has_more_budget = settings["max_evaluations"] > self.stored["settings"]["max_evaluations"]
        for name in self.stored["settings"] | settings:
            if name not in _MAY_CHANGE and (value := self.stored["settings"].get(name)) != settings.get(name):
                raise InputError(
                    f"{self.path} is from a run with {name}={value!r}, not {settings.get(name)!r}. "
                    f"To go on with it, run with that {name}. {_AFRESH}"
                )
        witnesses = [values.to(target.like) for values in self.stored["witness"]]
        with self._decoding([]) as decoded:
            if self.stored["torchcal_format"] == 1:
                (attributes, *_) = self.stored["objects"]
                # It did not count failures, so the verdict must look for them.
                self.ledger = Ledger(**{name: decoded(value) for name, value in attributes.items()}, failures=1)
            else:
                self.ledger = decoded(self.stored["ledger"])
        target.ledger.centring = self.ledger.centring
        if self.stored["problem"] != self.header["problem"] or not reproduces(target.evaluate, witnesses):
            raise InputError(f"{self.path} is from another problem: the data, model or priors differ. {_AFRESH}")
        target.witnesses = Witnesses(witnesses)

    def restore(self, kinds: Iterable[type], upgrade: Callable[..., SamplerState]) -> SamplerState | None:
        """The stored state, if there is one. The target's ledger goes back to that moment too.

        `kinds` are the classes that the state is made of, and `upgrade` makes one from version 1's `Attributes`.
        """
        if not self.stored:
            return None
        self.target.ledger = self.ledger
        with self._decoding(kinds) as decoded:
            if self.stored["torchcal_format"] > 1:
                return decoded(self.stored["state"])
            owners = self.stored["objects"][1:]
            return upgrade(*({name: decoded(value) for name, value in owner.items()} for owner in owners))

    @contextmanager
    def _decoding(self, kinds: Iterable[type]) -> Iterator[Callable[[object], Any]]:
        classes = {kind.__name__: kind for kind in (*kinds, Ledger, State, Centring)}
        try:
            yield lambda value: _decoded(value, classes, self.target.like.device)
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{self.path} is from torchcal {self.stored['torchcal_version']}, whose sampler kept another state "
                f"than this one does ({brief(error)}). Finish the run with the torchcal that began it. {_AFRESH}"
            ) from error

    def offer(self, state: object) -> None:
        """`state` is all that the sampler needs to go on."""
        if self.path is None or self.target.witnesses is None or self.is_frozen or self.target.ledger.overdrawn:
            return
        self.pending = (state, replace(self.target.ledger), self.target.witnesses)
        if time.monotonic() >= self.due:
            self._write()

    def freeze(self) -> None:
        """Takes no more states, since what follows is cut short and no run should go on from it."""
        self.is_frozen = True

    def begin_again(self) -> None:
        """For another sampler, whose states replace those of the last."""
        self.stored = {}
        self.contents = {}
        self.pending = None

    def _contents_with(self, record: dict[str, Any]) -> dict[str, Any]:
        return record | {"sequel": self.contents.get("sequel", {})}

    def _write(self) -> None:
        if self.path is None or self.pending is None:
            return
        start = time.monotonic()
        state, ledger, witnesses = self.pending
        record = {"witness": witnesses.selected(), "ledger": _encoded(ledger), "state": _encoded(state)}
        self.contents = self._contents_with(FORMAT.header() | self.header | record)
        torch.save(self.contents, buffer := io.BytesIO())  # it would hide a full disk
        try:
            with atomic_path(self.path) as temporary:
                temporary.write_bytes(buffer.getbuffer())
        except OSError as error:
            if not self.has_warned:
                warnings.warn(f"The run goes on without a new checkpoint. {error}", TorchcalWarning, stacklevel=2)
            self.has_warned = True
        self.pending = None
        self.due = start + max(SECONDS_BETWEEN_WRITES, (time.monotonic() - start) / _SHARE_FOR_WRITING)

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self._write()


class Sequel(Checkpoint):
    """Of a sampler that goes on from the result of the `first`, which took `evaluations`. One file holds both.

    A later call may lengthen the first run. The sequel still goes on from its own state, wherever it began.
    """

    def __init__(self, first: Checkpoint, evaluations: int) -> None:
        super().__init__()
        self.path = first.path
        self.stored = first.contents.get("sequel", {})
        self.first = first
        self.evaluations_before = evaluations

    def bind(self, target: Target, settings: Mapping[str, Any]) -> None:
        super().bind(target, {**settings, "init": None})
        if self.stored:
            self.ledger.evaluations += self.evaluations_before - self.stored["evaluations_before"]

    def _contents_with(self, record: dict[str, Any]) -> dict[str, Any]:
        return self.first.contents | {"sequel": record | {"evaluations_before": self.evaluations_before}}


def _read(path: Path) -> dict[str, Any]:
    with FORMAT.reading(path) as file:
        with zipfile.ZipFile(file) as archive:
            if archive.testzip():  # torch.load does not look at the checksums
                raise ValueError("its contents have changed since it was saved")
        file.seek(0)
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # torch's own message advises loading it unsafely
            raise ValueError("it holds more than tensors and plain values") from None
        FORMAT.check(path, stored if isinstance(stored, dict) else {})
        contents = ["objects"] if stored["torchcal_format"] == 1 else ["ledger", "state"]
        record = {name: stored[name] for name in (*FORMAT.header(), "settings", "problem", "witness", *contents)}
        return record | {"sequel": stored.get("sequel", {})}


def _encoded(value: object) -> object:
    """An instance becomes {its class's name: its fields}."""
    if isinstance(value, np.ndarray):
        return {"array": torch.from_numpy(value)}
    if is_dataclass(value):
        return {type(value).__name__: {field.name: _encoded(getattr(value, field.name)) for field in fields(value)}}
    if type(value) in (list, tuple):
        return type(value)(map(_encoded, value))  # type: ignore[call-arg, call-overload]
    if isinstance(value, tuple):
        return {type(value).__name__: list(map(_encoded, value))}
    return value.item() if isinstance(value, np.generic) else value


def _decoded(value: object, classes: Mapping[str, type], device: torch.device) -> Any:  # noqa: ANN401
    if isinstance(value, list | tuple):
        return type(value)(_decoded(item, classes, device) for item in value)
    if not isinstance(value, dict):
        return value.to(device) if isinstance(value, Tensor) else value
    ((kind, content),) = value.items()
    if kind == "array":
        return content.numpy()
    if isinstance(content, list):
        return classes[kind](*_decoded(content, classes, device))
    return classes[kind](**{name: _decoded(field, classes, device) for name, field in content.items()})
