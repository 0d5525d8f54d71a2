"""`torchcal fit`: from a config to a folder of results."""

import itertools
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from torchcal.cli.config import Config
from torchcal.cli.folders import FolderInUseError, claimed
from torchcal.cli.launch import launched
from torchcal.cli.status import NOT_CONVERGED
from torchcal.errors import InputError
from torchcal.inference import Posterior, sample
from torchcal.inference.runner import RESUMABLE
from torchcal.io import atomic_path, user_path
from torchcal.problem import Problem
from torchcal.reactions import global_fit

if TYPE_CHECKING:
    from lightning.fabric import Fabric

RESULTS = ("posterior.nc", "summary.txt", "fit.png", "corner.png", "config.yaml")
CHECKPOINT = "checkpoint.pt"


def fit(config_path: Path, out: Path | None, overwrite: bool, resume: bool = False, device: str | None = None) -> int:
    config = Config.read(config_path)
    config.device = device or config.device
    fabric = launched(config.device)
    if fabric is not None and fabric.global_rank > 0:
        with chdir(config.directory):
            _sample(config.build(), config, None, fabric)
        return 0  # torchrun would end rank 0, which is still writing, at any other status

    _require_free(next(_candidates(config_path, out, overwrite, resume)), config_path, overwrite, resume)
    problem = config.build()  # which may take long, so that was checked first
    with _destination(config_path, out, overwrite, resume) as shown:
        folder = shown.absolute()
        checkpoint = folder / CHECKPOINT
        if overwrite:
            checkpoint.unlink(missing_ok=True)
        if resume:
            _announce_resuming(shown / CHECKPOINT, config.method)
        with chdir(config.directory):
            try:
                posterior = _sample(problem, config, checkpoint if config.method in RESUMABLE else None, fabric)
            except KeyboardInterrupt:
                if checkpoint.exists():
                    print(f"\nTo go on, run the same command with --resume --out {shown}", file=sys.stderr)
                raise
            config.seed = posterior.seed
            _write(folder, config, problem, posterior)
        checkpoint.unlink(missing_ok=True)
        print(f"\nWrote {', '.join(_held(folder, RESULTS))} to {shown}")
    return 0 if posterior.converged else NOT_CONVERGED


def _announce_resuming(checkpoint: Path, method: str) -> None:
    if checkpoint.exists() and method not in RESUMABLE:
        raise InputError(f"{checkpoint} is from a run with another method.")
    print(f"Resuming from {checkpoint}" if checkpoint.exists() else "No checkpoint: starting afresh", file=sys.stderr)


def _sample(problem: Problem, config: Config, checkpoint: Path | None, fabric: "Fabric | None") -> Posterior:
    return sample(
        problem,
        config.method,
        config.seed,
        config.ess,
        chains=config.chains,
        max_evaluations=config.max_evaluations,
        init=config.init,
        checkpoint=checkpoint,
        device=config.device if fabric is None else None,
        fabric=fabric,
    )


def _write(folder: Path, config: Config, problem: Problem, posterior: Posterior) -> None:
    from torchcal import plot  # matplotlib is slow to import

    try:
        _save(posterior, folder)
    finally:
        print(posterior.summary())
    if of_data := global_fit.report(problem, posterior.samples.mean(0)):
        print(f"\n{of_data}")
    for stale in RESULTS[1:]:
        (folder / stale).unlink(missing_ok=True)
    with atomic_path(folder / "config.yaml") as path:
        config.write(path)
    with atomic_path(folder / "summary.txt") as path:
        path.write_text("\n\n".join(filter(None, [posterior.summary(), of_data, f"{problem}\n"])), encoding="utf-8")
    with atomic_path(folder / "corner.png") as path:
        plot.corner(posterior).savefig(path, dpi=110)
    if problem.differentiable or config.max_evaluations is None:  # the bands would call a black box past its limit
        with atomic_path(folder / "fit.png") as path:
            plot.fit(problem, posterior).savefig(path, dpi=110)


def _save(posterior: Posterior, folder: Path) -> None:
    """If the folder's disk is full, a finished fit goes to the temporary or the home folder."""
    try:
        posterior.save(folder / "posterior.nc")
    except OSError as error:
        for place in (tempfile.gettempdir(), "~"):
            spare = user_path(place) / f"torchcal-posterior-{uuid.uuid4().hex[:8]}.nc"
            with suppress(OSError):
                posterior.save(spare)
                break
        else:
            raise
        raise InputError(f"{error.strerror} The posterior was saved as {spare} instead.") from error


def _held(folder: Path, names: tuple[str, ...] = (*RESULTS, CHECKPOINT)) -> list[str]:
    return [name for name in names if (folder / name).exists()]


@contextmanager
def _destination(config_path: Path, out: Path | None, overwrite: bool, resume: bool) -> Iterator[Path]:
    """The folder for the results, which no other run can take meanwhile."""
    has_choice = out is None and not overwrite
    for folder in _candidates(config_path, out, overwrite, resume):
        with ExitStack() as stack:
            try:
                stack.enter_context(claimed(folder))
            except FolderInUseError:
                if has_choice and not (resume and _held(folder)):
                    continue
                raise
            if has_choice and not resume and _held(folder):  # another run has just finished there
                continue
            _require_free(folder, config_path, overwrite, resume)
            yield folder
            return


def _candidates(config_path: Path, out: Path | None, overwrite: bool, resume: bool) -> Iterator[Path]:
    first = Path("runs", config_path.stem)
    if out is not None or overwrite:
        return iter([out or first])
    interrupted = [
        path
        for path in Path("runs").glob(f"*/{CHECKPOINT}")
        if re.fullmatch(rf"{re.escape(first.name)}(-\d+)?", path.parent.name)
    ]
    if resume and interrupted:
        return iter([max(interrupted, key=os.path.getmtime).parent])
    folders = itertools.chain([first], (first.with_name(f"{first.name}-{n}") for n in itertools.count(2)))
    return (folder for folder in folders if not _held(folder))


def _require_free(out: Path, config_path: Path, overwrite: bool, resume: bool) -> None:
    if (out / "config.yaml").resolve() == config_path.resolve():
        raise InputError(f"The results would replace {config_path} itself. Choose another --out.")
    unfinished = (out / CHECKPOINT).exists()
    if _held(out) and not overwrite and not (resume and unfinished):
        remedy = "--resume or --overwrite" if unfinished else "--overwrite"
        raise InputError(f"{out} already holds {', '.join(_held(out))}. Choose another --out, or pass {remedy}.")
