"""The left side of a formula, which is a column or Surv(...)."""

import re

import numpy as np
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.formula.parsing import Formula, parse
from torchcal.formula.table import Table


def read_outcome(formula: str) -> tuple[list[str], Formula]:
    """Its columns, which are y; or exit and event; or entry, exit and event. And the formula of the right side."""
    survival = re.fullmatch(r"\s*Surv\s*\((.*?)\)\s*~(.*)", formula, re.DOTALL)
    if not survival:
        parsed = parse(formula)
        return [parsed.response], parsed
    columns = [name.strip().strip("`") for name in re.findall(r"(?:`[^`]*`|[^,])+", survival[1])]
    if len(columns) not in (2, 3):
        raise InputError(f"Write Surv(exit, event) or Surv(entry, exit, event), not Surv({survival[1]}).")
    return columns, parse(f"y ~{survival[2]}")._replace(response=columns[-2])


def read_events(table: Table, name: str) -> Tensor:
    events = table.constant(name)
    require_rows((events == 0) | (events == 1), f"The column {name!r} must hold 0 or 1")
    return events


def require_rows(valid: Tensor | np.ndarray, rule: str) -> None:
    if (bad := np.flatnonzero(~as_numpy(valid))).size:
        raise InputError(f"{rule}, but {len(bad)} row(s) break that, the first being row {bad[0]}.")
