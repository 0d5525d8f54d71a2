"""Prints pip constraints that hold each dependency to the lowest version that pyproject.toml allows.

torch is left out, since pip's builds of it are gigabytes. `make test-lowest` takes the one that PYTHON has.
"""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["arviz"], *extras["cryoem"]]:
    bound = re.match(r"([\w.-]+)>=([\w.]+)", requirement)
    if bound is None:
        raise SystemExit(f"{requirement} has no lower bound.")
    if bound[1] != "torch":
        print(f"{bound[1]}=={bound[2]}")
