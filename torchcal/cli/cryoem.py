"""`torchcal reconstruct`, `preimage` and `trajectory`: from a refinement's particles to a folder of maps."""

import argparse
import gc
import re
import warnings
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torchcal.cli.folders import claimed
from torchcal.cli.launch import launched
from torchcal.cli.status import NOT_CONVERGED
from torchcal.errors import InputError

_FRAMES = r"frame_\d{3}\.mrc|trajectory\.cxc"
_RESULTS = {
    "reconstruct": r"(map|half[12])\.mrc|fsc\.csv",
    "preimage": (
        r"state_\d{3}(\.star|\.cs|(_half[12])?\.mrc)|(latent|targets)\.npy|report\.html|model\.nc|particles\.csv"
        rf"|(consensus|variance|component_\d)\.mrc|{_FRAMES}"
    ),
    "trajectory": _FRAMES,
}
_READING = ("datadir", "passthrough", "pixel_size", "amplitude_contrast", "invert")
_MAPPING = ("mask", "box", "pad", "memory")
_LATENT = ("latent", "independent", "model", "latent_dim", "latent_sd", "resolution")
_SETTINGS = {
    "reconstruct": (*_MAPPING, "sym"),
    "preimage": (*_MAPPING, *_LATENT, "sym", "targets", "states", "mode", "seed"),
    "trajectory": (*_MAPPING, "model", "along", "between", "frames"),
}
_GROUPS = "Cn, Dn, T, O, I, I1 or I2"


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=purpose)
        parser.set_defaults(run=_run, command=name)
        _add_common(parser)
        return parser

    plain = command("reconstruct", "one cryo-EM map and its half-maps, from particles with poses")
    plain.add_argument("--sym", default="C1", help=f"{_GROUPS} (default: C1)")
    _add_states(command("preimage", "cryo-EM maps of conformational states, with a report"))
    _add_path(command("trajectory", "cryo-EM maps along a component or between two states, as a series"))


def _add_common(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("particles", type=Path, help="a RELION STAR file or a cryoSPARC .cs file")
    add("--out", type=Path, required=True, metavar="DIR", help="folder for the results")
    add("--overwrite", action="store_true", help="replace an earlier result")
    add("--mask", type=Path, metavar="MRC", help="for the FSC, and for a latent found from the images")
    add("--datadir", type=Path, metavar="DIR", help="the folder from which the stack paths start")
    add("--passthrough", type=Path, metavar="CS", help="default: one beside the .cs file that has its particles")
    add("--box", type=int, help="downsample to this box")
    add("--pad", type=int, default=2, help="1 takes an eighth of the memory, and is less accurate (default: 2)")
    add("--memory", metavar="GB", help="the budget of each rank, such as 16 or 500MB (default: half of all)")
    add("--device", default="cpu", help="such as cuda (default: cpu)")
    add("--pixel-size", type=float, metavar="ANGSTROM", help="in place of the file's")
    add("--amplitude-contrast", type=float, metavar="FRACTION", help="in place of the file's")
    add("--invert", action="store_true", help="the particles are dark on a light ground")


def _add_states(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--sym", help=f"{_GROUPS} (default: C1, or the model's)")
    source = command.add_mutually_exclusive_group().add_argument
    source("--latent", type=Path, metavar="FILE", help=".npy, .npz, .pkl, 3DVA .cs or text (default: from the images)")
    source("--model", type=Path, metavar="FILE", help="model.nc of an earlier run, in place of a new fit")
    add("--independent", action="store_true", help="--latent was not fitted to these images: a time or a dose, say")
    add("--latent-dim", type=int, metavar="D", help="components to fit (default: those that the images depend on)")
    add("--latent-sd", type=float, nargs="+", metavar="SD", help="the noise of --latent: one value, or one a column")
    add("--resolution", type=float, metavar="ANGSTROM", help="of the latent's fit (default: where the signal ends)")
    where = command.add_mutually_exclusive_group().add_argument
    where("--targets", type=Path, metavar="FILE", help="a row of latent coordinates for each state")
    where("--states", type=int, metavar="N", help="their number (default: 8, or one for each compact class)")
    add("--mode", choices=("linear", "constant"), default="linear", help="constant fits no slopes (default: linear)")
    add("--seed", type=_seed, default=0, help="of the starting points and the permutations (default: 0)")


def _add_path(command: argparse.ArgumentParser) -> None:
    command.add_argument("--model", type=Path, required=True, metavar="FILE", help="model.nc, from torchcal preimage")
    path = command.add_mutually_exclusive_group().add_argument
    path("--along", type=int, metavar="COMPONENT", help="its number, from 0 (default: 0)")
    path("--between", type=int, nargs=2, metavar="STATE", help="the numbers of two of the model's states")
    command.add_argument("--frames", type=int, default=8, metavar="N", help="the number of maps (default: 8)")


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("must be a whole number from 0")
    return int(text)


def _imported() -> ModuleType:
    """An optional extra. Its libraries' objects last, and searching them for garbage would take a second in all."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return import_module("torchcal.cryoem")
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from None
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def _run(arguments: argparse.Namespace) -> int:
    cryoem = _imported()
    command = {"reconstruct": cryoem.reconstruct, "preimage": cryoem.preimage, "trajectory": cryoem.trajectory}

    def given(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: vars(arguments)[name] for name in names}

    _earlier_results(arguments)
    particles = cryoem.read_particles(arguments.particles, **given(_READING))
    fabric = launched(arguments.device)  # its ranks share the particles
    rank, device = (0, arguments.device) if fabric is None else (fabric.global_rank, fabric.device)
    with claimed(arguments.out) if rank == 0 else nullcontext():
        earlier = _earlier_results(arguments)  # another run may have finished there meanwhile
        with warnings.catch_warnings(action="ignore" if rank else None):
            result = command[arguments.command](particles, device=device, **given(_SETTINGS[arguments.command]))
        if rank == 0:
            for stale in earlier:
                if stale.name.startswith(("state_", "report")):
                    stale.unlink()
            result.save(arguments.out)
            print(f"{result}\n\nWrote the maps to {arguments.out}")
    has_failed = isinstance(result, cryoem.States) and not result.converged
    return NOT_CONVERGED if has_failed and rank == 0 else 0


def _earlier_results(arguments: argparse.Namespace) -> list[Path]:
    out = arguments.out
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, and --out names a folder.")
    if arguments.command == "preimage":
        from torchcal.cryoem.states.result import spare_other_files  # an optional extra

        spare_other_files(out)
    found = [path for path in sorted(out.glob("*")) if re.fullmatch(_RESULTS[arguments.command], path.name)]
    for name in ("particles", "mask", "latent", "targets", "model"):
        if (path := vars(arguments).get(name)) and path.resolve() in map(Path.resolve, found):
            raise InputError(f"The results would replace {path} itself. Choose another --out.")
    if found and not arguments.overwrite:
        raise InputError(f"{out} already holds {found[0].name}. Choose another --out, or pass --overwrite.")
    return found
