"""Runs of a simulator, which survive a crash."""

import io
import math
import tempfile
import warnings
from collections.abc import Callable
from hashlib import sha256
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from numpy.typing import ArrayLike

from torchcal.arrays import as_numpy
from torchcal.emulator.designs import require_order
from torchcal.emulator.digest import digest, digest_of_helpers
from torchcal.errors import InputError, TorchcalWarning
from torchcal.io import Format, PathLike, atomic_path, user_path
from torchcal.io.frames import real_tensor
from torchcal.modes import start_method_left_open
from torchcal.progress import progress_bar

FORMAT = Format("simulation run", 1, "Delete it, and that run is repeated.")
_RUNS_FOR_EACH_CHECK = 10
_MOST_CHECKS = 3
_ROUNDING = 1e-9  # a sum in another order


class _Version(NamedTuple):
    simulator: str
    helpers: str  # empty if the user gave the version, and in runs from before it was recorded

    def matches(self, other: "_Version") -> bool:
        are_helpers_known = self.helpers and other.helpers
        return self.simulator == other.simulator and (self.helpers == other.helpers or not are_helpers_known)


class _Run(NamedTuple):
    theta: np.ndarray
    output: np.ndarray


@start_method_left_open()
def simulate(
    simulator: Callable[..., ArrayLike],
    design: ArrayLike,
    cache: PathLike | None = None,
    *,
    workers: int = 1,
    version: str | None = None,
    progress: bool = True,
) -> np.ndarray:
    """Runs a simulator over a design, in parallel, and keeps each run.

    A run that raises gives NaN and a warning, and is tried again the next time.

    Args:
        simulator: Called as simulator(*row). Its outputs are flattened into one vector.
        design: (n, ndim)
        cache: A folder, to which each run is written as it ends.
        workers: The number of processes, or -1 for all cores.
        version: Cached runs of another version are refused. By default it is a digest of the simulator's code and
            constants, and up to three stored runs are repeated as a check. Give one if runs are random or costly.
        progress: Whether to show a progress bar.

    Returns:
        (n, outputs)

    Example:
        ```python
        outputs = tc.simulate(simulator, tc.design(params, 30), cache="simulations", workers=8)
        ```
    """
    rows = as_numpy(real_tensor(design, "The design")).astype("<f8")
    if rows.ndim != 2 or not rows.size or not np.isfinite(rows).all():
        raise InputError(f"A design is finite numbers of shape (runs, parameters); this one has shape {rows.shape}.")
    if not isinstance(workers, Integral) or not workers:
        raise InputError(f"workers is a number of processes, or -1 for all cores, not {workers!r}.")
    require_order(simulator, design)
    is_checked = version is None and cache is not None
    current = _Version(digest(simulator), digest_of_helpers(simulator)) if is_checked else _Version(str(version), "")
    folder = None if cache is None else user_path(cache).absolute()  # a simulator may change directory
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # fail now, not after a run
    paths = [folder and folder / _file_name(row) for row in rows]
    results: list[np.ndarray | str | None] = [_stored(path, current) for path in paths]
    if folder is not None and is_checked:
        stored = [
            _Run(row, output) for row, output in zip(rows, results, strict=True) if isinstance(output, np.ndarray)
        ]
        _require_same_behaviour(simulator, stored or _others(folder, current), folder, current.simulator, workers)
    unsaved = []
    jobs = [delayed(_run)(simulator, i, rows[i], paths[i], current) for i, done in enumerate(results) if done is None]
    with progress_bar("simulate", len(jobs), progress) as bar:
        for i, result, error in Parallel(workers, return_as="generator_unordered", batch_size=1)(jobs):
            results[i] = result
            unsaved += [error] if error else []
            bar.update()
    if unsaved:
        warnings.warn(
            f"{len(unsaved)} run(s) are returned, but not stored. {unsaved[0]}", TorchcalWarning, stacklevel=3
        )
    return _stacked(rows, results)


def _stacked(rows: np.ndarray, results: list[np.ndarray | str | None]) -> np.ndarray:
    """The outputs, with NaN for each run that has the reason of its failure in their place."""
    failed = [i for i, result in enumerate(results) if isinstance(result, str)]
    sizes = sorted({result.size for result in results if isinstance(result, np.ndarray)})
    if len(sizes) > 1:
        raise InputError(f"The simulator must give the same number of outputs from every run, but gave {sizes}.")
    if failed:
        message = f"{len(failed)} of {len(rows)} runs failed, the first at {rows[failed[0]]} with {results[failed[0]]}"
        if not sizes:
            raise InputError(message)
        warnings.warn(f"{message}. Their outputs are NaN.", TorchcalWarning, stacklevel=4)
    return np.stack([result if isinstance(result, np.ndarray) else np.full(sizes, np.nan) for result in results])


def _run(
    simulator: Callable[..., ArrayLike], i: int, row: np.ndarray, path: Path | None, version: _Version
) -> tuple[int, np.ndarray | str, OSError | None]:
    """`i`, the output or why there is none, and why it could not be stored."""
    output = _output(simulator, row)
    if path is not None and not isinstance(output, str):
        content = io.BytesIO()
        np.savez(content, **version._asdict(), theta=row, output=output, **FORMAT.header())
        try:
            with atomic_path(path) as temporary:
                temporary.write_bytes(content.getbuffer())
        except OSError as error:
            return i, output, error
    return i, output, None


def _output(simulator: Callable[..., ArrayLike], row: np.ndarray) -> np.ndarray | str:
    try:
        if (result := simulator(*row.tolist())) is None or np.iscomplexobj(as_numpy(result)):
            raise TypeError("the simulator must return real numbers")
        return np.array(as_numpy(result), dtype=float).ravel()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _read(path: Path) -> tuple[_Run, _Version]:
    """With the version that made it."""
    with FORMAT.reading(path) as file, np.lib.npyio.NpzFile(file) as stored:
        FORMAT.check(path, stored)
        if path.name != _file_name(stored["theta"]):
            raise ValueError("it is the run at another point")
        version = _Version(str(stored["simulator"]), str(stored.get("helpers", "")))
        return _Run(stored["theta"], stored["output"]), version


def _file_name(row: np.ndarray) -> str:
    return f"{sha256(row.tobytes()).hexdigest()[:32]}.npz"


def _stored(path: Path | None, version: _Version) -> np.ndarray | None:
    if path is None or not path.exists():
        return None
    run, stored_version = _read(path)
    if not version.matches(stored_version):
        raise InputError(
            f"The runs in {path.parent} are from another version of the simulator. Use a new folder, or, if its "
            f"results are the same, pass version={stored_version.simulator!r}."
        )
    return run.output


def _others(folder: Path, version: _Version) -> list[_Run]:
    """Some runs of other designs. New runs must agree with them too, or the folder would hold two simulators'."""
    found = map(_read, islice(sorted(folder.glob("[0-9a-f]" * 32 + ".npz")), _RUNS_FOR_EACH_CHECK))
    return [run for run, stored_version in found if version.matches(stored_version)]


def _require_same_behaviour(
    simulator: Callable[..., ArrayLike], stored: list[_Run], folder: Path, version: str, workers: int
) -> None:
    """No digest sees every module, file and program that a simulator depends on."""
    chosen = _far_apart([run for run in stored if np.nan_to_num(run.output).any()] or stored)
    repeated = Parallel(workers)(delayed(_output)(simulator, run.theta) for run in chosen)
    for run, output in zip(chosen, repeated, strict=True):
        if isinstance(output, str):
            finding = f"now fails with {output}"
        elif output.shape != run.output.shape or not np.allclose(output, run.output, _ROUNDING, 0, equal_nan=True):
            finding = "now gives other outputs"
        else:
            continue
        raise InputError(
            f"The runs in {folder} are from another version of the simulator: the one at {run.theta} {finding}. "
            f"Use a new folder, or, if the simulator is unchanged and random, pass version={version!r}."
        )


def _far_apart(runs: list[_Run]) -> list[_Run]:
    """A change may show on one flank of the design alone."""
    if not runs:
        return []
    points = np.array([run.theta for run in runs])
    points = (points - points.mean(0)) / np.where(points.std(0) > 0, points.std(0), 1)
    distances = np.linalg.norm(points, axis=1)
    chosen: list[_Run] = []
    for _ in range(min(_MOST_CHECKS, math.ceil(len(runs) / _RUNS_FOR_EACH_CHECK))):
        farthest = int(distances.argmax())
        from_it = np.linalg.norm(points - points[farthest], axis=1)
        distances = np.minimum(distances, from_it) if chosen else from_it
        chosen.append(runs[farthest])
    return chosen
