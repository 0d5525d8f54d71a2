"""Builds torchcal, tests it on a GPU, and times its kernels and whole fits.

It needs neither make, a virtual environment nor a network.
Everything is installed into a temporary folder. The status is zero only if every chosen step ran and passed.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOR_THE_TESTS = ["pytest", "hypothesis", "mrcfile", "starfile"]
SANITIZER_TOOLS = ["memcheck", "initcheck", "racecheck", "synccheck"]
STEPS = ["operators", "sanitizer", "modules", "timing", "fits"]


def run(*command: object, **environment: str) -> bool:
    words = list(map(str, command))
    print(f"\n$ {shlex.join(words)}", flush=True)
    return subprocess.run(words, cwd=ROOT, env=os.environ | environment).returncode == 0


def require_gpu() -> None:
    if find_spec("torch") is None:
        sys.exit(f"Nothing was checked: {sys.executable} has no torch.")
    import torch

    if not torch.cuda.is_available():
        cause = "finds no GPU or no driver" if torch.version.cuda else "was built without CUDA"
        sys.exit(f"Nothing was checked: this needs a GPU, and torch {torch.__version__} {cause}.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")


def require_packages(site: Path) -> None:
    def key(requirement: str) -> str:
        return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()

    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"] + FOR_THE_TESTS
    present = {key(found.name) for found in distributions(path=[str(site), *sys.path])}
    if missing := [requirement for requirement in needed if key(requirement) not in present]:
        sys.exit(
            f"Nothing was checked: {', '.join(missing)} must be installed. "
            "Without a network, bring their wheels and those of their dependencies in a folder, and pass --wheels."
        )


def install(site: Path, wheels: Path | None, on_gpu: bool) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", site]
    if wheels and not run(*pip, "--no-index", *sorted(wheels.resolve().glob("*.whl"))):
        sys.exit(f"Nothing was checked: the wheels in {wheels} could not be installed.")
    require_packages(site)
    offline = ["--no-build-isolation"] if find_spec("scikit_build_core") else []
    if not run(*pip, *offline, ROOT, TORCHCAL_CUDA=str(int(on_gpu))):
        sys.exit("Nothing was checked: the build failed.")


def check(site: Path, device: str, steps: list[str], size: int, fits: list[str]) -> dict[str, bool]:
    # -S and -P keep an editable install and the checkout from hiding the new build.
    python = [sys.executable, "-S", "-P"]
    path = {"PYTHONPATH": os.pathsep.join([str(site), *sys.path[1:]])}
    pytest = [*python, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--device={device}"]
    operators = "tests/devices/test_operators.py"

    is_new = "import sys, torchcal; assert torchcal.__file__.startswith(sys.argv[1]), torchcal.__file__"
    if not (run(*python, "-c", is_new, site, **path) and run(*python, "-m", "torchcal", "doctor", **path)):
        sys.exit("Nothing was checked: the new build does not import.")
    passed = {}
    if "operators" in steps:
        passed["operators"] = run(*pytest, operators, **path)
    for tool in SANITIZER_TOOLS if "sanitizer" in steps else []:
        # torch probes the driver with calls that may fail, and its cache of memory would hide an overrun.
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        tests = [*pytest, operators, "-k", "not stream"]
        passed[tool] = run(*sanitizer, *tests, PYTORCH_NO_CUDA_MEMORY_CACHING="1", **path)
    if "modules" in steps:
        others = [f"--ignore={operators}", "--ignore=tests/devices/test_pretend_device.py"]
        passed["modules"] = run(*pytest, "tests/devices", *others, **path)
    if "timing" in steps:
        passed["timing"] = run(*python, "benchmarks/gpu.py", f"--device={device}", f"--size={size}", **path)
    if "fits" in steps:
        options = [
            f"--device={device}",
            *(["--fits", *fits] if fits else []),
            *(["--small"] if device == "cpu" else []),
        ]
        # Unlike the others, it imports its neighbours.
        passed["fits"] = run(sys.executable, "-S", "benchmarks/whole_fits.py", *options, **path)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, help="a folder of wheels of the packages that this Python lacks")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="run only these, after the build")
    parser.add_argument("--size", type=int, help="scales the timed inputs (default: 64, or 1 in a rehearsal)")
    parser.add_argument("--fits", nargs="+", default=[], help="time only these fits of benchmarks/whole_fits.py")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU as the device, and no sanitizer")
    arguments = parser.parse_args()
    on_gpu = not arguments.rehearse
    steps = [step for step in arguments.steps if on_gpu or step != "sanitizer"]
    if on_gpu:
        require_gpu()
    if "sanitizer" in steps and not shutil.which("compute-sanitizer"):
        sys.exit("Nothing was checked: put the CUDA toolkit's compute-sanitizer on the PATH, or choose other --steps.")
    with tempfile.TemporaryDirectory() as folder:
        install(Path(folder), arguments.wheels, on_gpu)
        size = arguments.size or (64 if on_gpu else 1)
        passed = check(Path(folder), "cuda" if on_gpu else "cpu", steps, size, arguments.fits)
    print("\nOn the GPU:" if on_gpu else "\nA rehearsal on the CPU, which says nothing of a GPU:")
    for step, ok in passed.items():
        print(f"  {step:<12}{'passed' if ok else 'FAILED'}")
    for step in sorted(set(STEPS) - set(steps)):
        print(f"  {step:<12}not run")
    return 0 if passed and all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
