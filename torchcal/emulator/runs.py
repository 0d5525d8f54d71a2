"""Where to run a simulator, and runs that survive a crash."""

import math
import tempfile
import warnings
from collections.abc import Callable, Iterable
from hashlib import sha256
from numbers import Integral
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from numpy.typing import ArrayLike
from scipy.stats import qmc

from torchcal.arrays import as_numpy
from torchcal.emulator.digest import digest
from torchcal.errors import InputError, TorchcalWarning
from torchcal.io import Format, PathLike, atomic_path, user_path
from torchcal.io.frames import real_tensor
from torchcal.modes import start_method_left_open
from torchcal.parameters import Layout, Parameter, Prior, as_parameters, unique
from torchcal.parameters.prior import JointPriors
from torchcal.progress import progress_bar
from torchcal.seeds import Seed

FORMAT = Format("simulation run", 1, "Delete it, and that run is repeated.")


def design(params: Parameter | Iterable[Parameter], n: int, seed: Seed = 0, *, priors: JointPriors = ()) -> np.ndarray:
    """Points that fill the prior evenly: a scrambled Sobol sequence, so a larger n extends a smaller.

    Args:
        params: The simulator's parameters, in the order of its arguments.
        n: The number of points.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        priors: Joint priors, as for a Problem.

    Returns:
        (n, ndim)
    """
    if not isinstance(n, Integral) or n < 1:
        raise InputError(f"A design needs a whole number of points, 1 or more, not {n!r}.")
    if not (params := unique(as_parameters(params))):
        raise InputError("A design needs one or more parameters.")
    joint = [(as_parameters(members), prior) for members, prior in priors]
    prior = Prior(Layout(params), joint)
    return prior.quantile(qmc.Sobol(prior.ndim, rng=seed).random_base2(math.ceil(math.log2(n)))[:n])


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
    """Runs a simulator over a design, in parallel and never twice for one point.

    A run that raises gives NaN and a warning, and is tried again the next time.

    Args:
        simulator: Called as simulator(*row), for a vector of outputs.
        design: (n, ndim)
        cache: A folder, to which each run is written as it ends.
        workers: The number of processes.
        version: Cached runs of another version are refused. By default it is a digest of the simulator's code and
            constants.
        progress: Whether to show a progress bar.

    Returns:
        (n, outputs)
    """
    rows = as_numpy(real_tensor(design, "The design")).astype("<f8")
    if rows.ndim != 2 or not rows.size or not np.isfinite(rows).all():
        raise InputError(f"A design is finite numbers of shape (runs, parameters); this one has shape {rows.shape}.")
    if not isinstance(workers, Integral) or not workers:
        raise InputError(f"workers is a number of processes, or -1 for all cores, not {workers!r}.")
    version = digest(simulator) if version is None else str(version)
    folder = None if cache is None else user_path(cache).absolute()  # a simulator may change directory
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # fail now, not after a run
    paths = [folder and folder / f"{sha256(row.tobytes()).hexdigest()[:32]}.npz" for row in rows]
    results: list[np.ndarray | str | None] = [
        _stored(path, row, version) for path, row in zip(paths, rows, strict=True)
    ]
    jobs = [delayed(_run)(simulator, i, rows[i], paths[i], version) for i, done in enumerate(results) if done is None]
    with progress_bar("simulate", len(jobs), progress) as bar:
        for i, result in Parallel(workers, return_as="generator_unordered", batch_size=1)(jobs):
            results[i] = result
            bar.update()

    failed = [i for i, result in enumerate(results) if isinstance(result, str)]
    sizes = sorted({result.size for result in results if not isinstance(result, str)})
    if len(sizes) > 1:
        raise InputError(f"The simulator must give the same number of outputs from every run, but gave {sizes}.")
    if failed:
        message = f"{len(failed)} of {len(rows)} runs failed, the first at {rows[failed[0]]} with {results[failed[0]]}"
        if not sizes:
            raise InputError(message)
        warnings.warn(f"{message}. Their outputs are NaN.", TorchcalWarning, stacklevel=2)
    return np.stack([np.full(sizes, np.nan) if isinstance(result, str) else result for result in results])


def _run(
    simulator: Callable[..., ArrayLike], i: int, row: np.ndarray, path: Path | None, version: str
) -> tuple[int, np.ndarray | str]:
    try:
        if (result := simulator(*row.tolist())) is None or np.iscomplexobj(as_numpy(result)):
            raise TypeError("the simulator must return real numbers")
        output = np.array(as_numpy(result), dtype=float).ravel()
    except Exception as error:
        return i, f"{type(error).__name__}: {error}"
    if path is not None:
        with atomic_path(path) as temporary:
            np.savez(temporary, simulator=version, theta=row, output=output, **FORMAT.header())
    return i, output


def _stored(path: Path | None, row: np.ndarray, version: str) -> np.ndarray | None:
    if path is None or not path.exists():
        return None
    with FORMAT.reading(path) as file, np.lib.npyio.NpzFile(file) as stored:
        FORMAT.check(path, stored)
        stored_version = str(stored["simulator"])
        output = stored["output"]
        if not np.array_equal(stored["theta"], row):
            raise ValueError("it is the run at another point")
    if stored_version != version:
        raise InputError(
            f"The runs in {path.parent} are from another version of the simulator. Use a new folder, or, if its "
            f"results are the same, pass version={stored_version!r}."
        )
    return output
