"""The left side of a formula, which is a column or Surv(...)."""

import re

from torchcal.errors import InputError
from torchcal.formula.parsing import Formula, parse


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
