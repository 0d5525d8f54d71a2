"""The YAML file that describes a fit."""

import contextlib
import difflib
import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import pydantic
from pydantic_core import ErrorDetails
from ruamel.yaml import YAMLError

from torchcal.cli.arguments import for_function, read_yaml, write_yaml
from torchcal.copies import copied
from torchcal.errors import InputError
from torchcal.problem import Problem

_MODULE_NAMES: set[str] = set()  # those that configs have put in sys.modules


class Config(pydantic.BaseModel, extra="forbid"):
    problem: str  # file.py:function or module:function
    arguments: dict[str, Any] = {}
    directory: str = "."  # where the problem is built and run, from the config's folder
    method: str = "auto"
    ess: pydantic.PositiveFloat = 4000
    seed: pydantic.NonNegativeInt | None = None
    chains: pydantic.PositiveInt | None = None
    max_evaluations: pydantic.PositiveFloat | None = None
    init: dict[str, Any] | list[Any] | None = None
    device: str | None = None

    @classmethod
    def read(cls, path: Path) -> "Config":
        if path.suffix == ".py" or ".py:" in path.name:
            raise InputError(f"{path} is not a config. Give a YAML file with the line `problem: file.py:function`.")
        try:
            entries = read_yaml(path)
        except YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {str(error).partition('To suppress')[0].strip()}") from error
        if not isinstance(entries, dict):
            raise InputError(f"{path} must hold `key: value` lines, starting with `problem: file.py:function`.")
        try:
            config = cls.model_validate({key: value for key, value in entries.items() if value is not None})
        except pydantic.ValidationError as error:
            raise InputError(f"In {path}: " + " ".join(map(_explained, error.errors()))) from error
        config.directory = str((path.parent / config.directory).resolve())
        return config

    def write(self, path: Path) -> None:
        entries = self.model_dump(exclude_none=True)
        with contextlib.suppress(ValueError):  # on Windows, another drive
            entries["directory"] = os.path.relpath(self.directory, path.parent.resolve())
        if self.problem.startswith("torchcal."):  # installed code needs no folder, and the installation may move
            del entries["directory"]
        write_yaml(entries, path)

    def build(self) -> Problem:
        """Runs the named function, in `directory`."""
        source, _, name = self.problem.rpartition(":")
        if not source or not name.isidentifier():
            raise InputError(f"`problem` must be file.py:function or module:function, not {self.problem!r}.")
        if source.endswith(".py") and not Path(self.directory, source).is_file():
            raise InputError(f"`problem` names {source}, which is not in {self.directory}.")
        # As for a script, modules beside it can be imported, then and later.
        sys.path.insert(0, str(Path(self.directory, source).parent) if source.endswith(".py") else self.directory)
        file = Path(self.directory, source).resolve()
        try:
            with contextlib.chdir(self.directory):
                names = vars(_module_of(file) if source.endswith(".py") else importlib.import_module(source))
                if not callable(names.get(name)):
                    raise InputError(f"{source} has no function {name!r}.")
                self.arguments = for_function(self.arguments, names[name])
                problem = names[name](**copied(self.arguments))
        except Exception as error:
            own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
            place = f"{source}, line {own[-1].lineno}" if own else self.problem
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            raise InputError(f"In {place}: {kind}{error}") from error
        if not isinstance(problem, Problem):
            raise InputError(f"{self.problem} must return a tc.Problem, not {type(problem).__name__}.")
        return problem


def _module_of(file: Path) -> ModuleType:
    """Runs the file as `import` would, so that a pool's workers can find its functions by name."""
    name = file.stem
    is_taken = name in sys.modules and name not in _MODULE_NAMES
    if is_taken or "." in name:  # then only forked workers can
        name = f"{name}_of_config".replace(".", "_")
    module = ModuleType(name)
    module.__file__ = str(file)
    sys.modules[name] = module
    _MODULE_NAMES.add(name)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))  # cached bytecode can miss a quick edit
    return module


def _explained(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"The key {key!r} is missing."
    if error["type"] != "extra_forbidden":
        return f"{key!r} is {error['input']!r}. {error['msg']}."
    close = difflib.get_close_matches(key.lower(), Config.model_fields, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(Config.model_fields)}."
    return f"Unknown key {key!r}. {hint}"
