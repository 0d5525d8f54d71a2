"""A sampler's state on disk: tensors and plain values, which load without running code."""

import dis
import hashlib
import inspect
import pickle
import time
import zipfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcal.errors import InputError
from torchcal.inference.targets.target import State, Target
from torchcal.inference.tempered.mixture import Mixture
from torchcal.io import Format, PathLike, atomic_path, user_path
from torchcal.problem import Problem

_AFRESH = "Delete it, or choose another place, to start afresh."
FORMAT = Format("checkpoint", 1, _AFRESH)
SECONDS_BETWEEN_WRITES = 10.0
_ENTRIES = ("torchcal_version", "settings", "problem", "layout", "witness", "objects")
_RECORDS: dict[str, Any] = {"State": State, "Mixture": Mixture}
_DATA = (Tensor, np.ndarray, torch.Generator, State, Mixture, list, str, int, float, type(None))


class Checkpoint:
    """Keeps the data attributes of some objects, whose tensors must never change in place. Without a path it is idle.

    On leaving a `with` block, for whatever reason, it writes the last state that it was offered.
    """

    def __init__(self, path: str | PathLike | None = None) -> None:
        self.path = None if path is None else user_path(path)
        self.stored = _read(self.path) if self.path is not None and self.path.exists() else {}
        self.pending: dict[str, Any] | None = None
        self.due = 0.0

    @property
    def resumed(self) -> bool:
        return bool(self.stored)

    def bind(self, target: Target, settings: dict[str, Any]) -> None:
        """Refuses a stored run that had other settings, or whose densities this target does not reproduce."""
        if self.path is None:
            return
        self.target, self.header = target, {"settings": settings, "problem": fingerprint(target.problem)}
        if not self.stored:
            return
        for name in self.stored["settings"] | settings:
            if (value := self.stored["settings"].get(name)) != settings.get(name):
                raise InputError(
                    f"{self.path} is from a run with {name}={value!r}, not {settings.get(name)!r}. {_AFRESH}"
                )
        if self.stored["problem"] != self.header["problem"] or not reproduces(target, self.stored["witness"]):
            raise InputError(f"{self.path} is from another problem: the data, model or priors differ. {_AFRESH}")

    def restore(self, *objects: Any) -> None:
        if not self.stored:
            return
        owners = self.target.ledger, *objects
        if self.stored["layout"] != _layout(owners):
            raise InputError(
                f"{self.path} is from torchcal {self.stored['torchcal_version']}, whose sampler kept another state "
                f"than this one does. Finish the run with the torchcal that began it. {_AFRESH}"
            )
        for owner, entries in zip(owners, self.stored["objects"], strict=True):
            for name, value in entries.items():
                if isinstance(generator := getattr(owner, name, None), torch.Generator):
                    generator.set_state(value)
                else:
                    vars(owner)[name] = _decoded(value, self.target.problem.probes.device)

    def offer(self, *objects: Any) -> None:
        """Call this wherever the objects hold all that is needed to go on."""
        if self.path is None:
            return
        owners = self.target.ledger, *objects
        self.pending = {
            **FORMAT.header(),
            **self.header,
            "layout": _layout(owners),
            "witness": witness(self.target.latest),
            "objects": [
                {name: _encoded(value) for name, value in vars(owner).items() if isinstance(value, _DATA)}
                for owner in owners
            ],
        }
        if time.monotonic() >= self.due:
            self._write()

    def _write(self) -> None:
        if self.path is not None and self.pending is not None:
            start = time.monotonic()
            with atomic_path(self.path) as temporary, temporary.open("wb") as file:
                torch.save(self.pending, file)
            self.pending, self.due = None, start + max(SECONDS_BETWEEN_WRITES, 20 * (time.monotonic() - start))

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self._write()


def fingerprint(problem: Problem) -> str:
    """Of the names, the priors' extents and the data. A model is known only by its values: see `reproduces`."""
    digest = hashlib.sha256(repr(problem.names).encode() + np.stack(problem.prior.extent[:2]).tobytes())
    for constraint in problem.constraints:
        digest.update(constraint.y.cpu().numpy().tobytes() + constraint.active.tobytes())
    return digest.hexdigest()


def witness(state: State) -> list[Tensor]:
    """A few of the most probable rows, with their densities."""
    return list(state.take(state.log_density().argsort(descending=True)[:4])[:3])


def reproduces(target: Target, rows: list[Tensor]) -> bool:
    z, *expected = (values.to(target.problem.probes) for values in rows)
    found, tolerance = target.evaluate(z, 1.0, False)[1:3], torch.finfo(z.dtype).eps ** 0.55
    return torch.allclose(torch.stack(found), torch.stack(expected), tolerance, tolerance)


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
        return {name: stored[name] for name in _ENTRIES}


def _layout(owners: tuple[Any, ...]) -> list[list[str]]:
    """The names in each object's state and in each kind of record, which change when the sampler does."""
    names = [sorted(vars(owner)) if type(owner) is SimpleNamespace else _assigned(owner.__class__) for owner in owners]
    return names + [list(record._fields) for record in _RECORDS.values()]


@cache
def _assigned(cls: Any) -> list[str]:
    """The attributes that its methods set. An instance cannot say, since many appear only in a later phase."""
    methods = (method for _, method in inspect.getmembers(cls, inspect.isfunction))
    return sorted({step.argval for m in methods for step in dis.get_instructions(m) if step.opname == "STORE_ATTR"})


def _encoded(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.ndarray):
        return {"array": torch.from_numpy(value)}
    if isinstance(value, State | Mixture):
        return {type(value).__name__: list(value)}
    if isinstance(value, list):
        return list(map(_encoded, value))
    return value.item() if isinstance(value, np.generic) else value


def _decoded(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        ((kind, content),) = value.items()
        return content.numpy() if kind == "array" else _RECORDS[kind](*_decoded(content, device))
    if isinstance(value, list):
        return [_decoded(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value
