"""`torchcal fit`: from a config to a folder of results."""

import itertools
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from torchcal.cli.config import Config
from torchcal.cli.launch import launched
from torchcal.cli.status import NOT_CONVERGED
from torchcal.errors import InputError
from torchcal.inference import Posterior, sample
from torchcal.inference.sampling import RESUMABLE
from torchcal.io import atomic_path
from torchcal.problem import Problem

if TYPE_CHECKING:
    from lightning.fabric import Fabric

RESULTS = ("posterior.nc", "summary.txt", "fit.png", "corner.png", "config.yaml")
CHECKPOINT = "checkpoint.pt"


def fit(config_path: Path, out: Path | None, overwrite: bool, resume: bool = False, device: str | None = None) -> int:
    config = Config.read(config_path)
    config.device = device or config.device
    fabric = launched(config.device)
    if fabric is not None and fabric.global_rank > 0:
        _sample(config.build(), config, None, fabric)
        return 0  # torchrun would end rank 0, which is still writing, at any other status

    _destination(config_path, out, overwrite, resume)  # fail now, not after building
    problem = config.build()
    folder = _destination(config_path, out, overwrite, resume)
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()  # fail now, not after the fit
    checkpoint = folder / CHECKPOINT
    if overwrite:
        checkpoint.unlink(missing_ok=True)
    if resume:
        print(
            f"Resuming from {checkpoint}" if checkpoint.exists() else "No checkpoint: starting afresh", file=sys.stderr
        )
        if checkpoint.exists() and config.method not in RESUMABLE:
            raise InputError(f"{checkpoint} is from a run with another method.")
    earlier = _held(folder, RESULTS)
    try:
        posterior = _sample(problem, config, checkpoint if config.method in RESUMABLE else None, fabric)
    except KeyboardInterrupt:
        if checkpoint.exists():
            print(f"\nTo go on, run the same command with --resume --out {folder}", file=sys.stderr)
        raise
    if not overwrite and _held(folder, RESULTS) != earlier:  # another run has finished there meanwhile
        folder = _destination(config_path, out, overwrite=False, resume=False)
    config.seed = posterior.seed
    _write(folder, config, problem, posterior)
    checkpoint.unlink(missing_ok=True)
    return 0 if posterior.converged else NOT_CONVERGED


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

    posterior.save(folder / "posterior.nc")
    for stale in RESULTS[1:]:
        (folder / stale).unlink(missing_ok=True)
    with atomic_path(folder / "config.yaml") as path:
        config.write(path)
    with atomic_path(folder / "summary.txt") as path:
        path.write_text(f"{posterior.summary()}\n\n{problem}\n", encoding="utf-8")
    print(posterior.summary())
    with atomic_path(folder / "corner.png") as path:
        plot.corner(posterior).savefig(path, dpi=110)
    if problem.differentiable or config.max_evaluations is None:  # the bands would call a black box past its limit
        with atomic_path(folder / "fit.png") as path:
            plot.fit(problem, posterior).savefig(path, dpi=110)
    print(f"\nWrote {', '.join(_held(folder, RESULTS))} to {folder}")


def _held(folder: Path, names: tuple[str, ...] = (*RESULTS, CHECKPOINT)) -> list[str]:
    return [name for name in names if (folder / name).exists()]


def _destination(config_path: Path, out: Path | None, overwrite: bool, resume: bool) -> Path:
    if out is None:
        first = Path("runs", config_path.stem)
        folders = itertools.chain([first], (first.with_name(f"{first.name}-{n}") for n in itertools.count(2)))
        out = first if overwrite else next(folder for folder in folders if not _held(folder))
        interrupted = [
            path
            for path in Path("runs").glob(f"*/{CHECKPOINT}")
            if re.fullmatch(rf"{re.escape(first.name)}(-\d+)?", path.parent.name)
        ]
        if resume and interrupted:
            out = max(interrupted, key=os.path.getmtime).parent
    if (out / "config.yaml").resolve() == config_path.resolve():
        raise InputError(f"The results would replace {config_path} itself. Choose another --out.")
    unfinished = (out / CHECKPOINT).exists()
    if _held(out) and not overwrite and not (resume and unfinished):
        remedy = "--resume or --overwrite" if unfinished else "--overwrite"
        raise InputError(f"{out} already holds {', '.join(_held(out))}. Choose another --out, or pass {remedy}.")
    return out
