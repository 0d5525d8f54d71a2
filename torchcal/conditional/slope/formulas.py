"""Reads the formulas of a marginal-slope model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchcal.conditional.outcome import read_outcome
from torchcal.errors import InputError
from torchcal.formula.expressions import columns_in, tree_of
from torchcal.formula.parsing import Declared, Formula, Variable, parse


class Formulas(NamedTuple):
    outcome: list[str]  # y; or exit and event; or entry, exit and event
    marginal: Formula
    slope: Formula
    given: str

    @property
    def is_survival(self) -> bool:
        return len(self.outcome) > 1


def read_formulas(formula: str, scores: Sequence[str], slope: str, given: str | None) -> Formulas:
    outcome, index = read_outcome(formula)
    slopes = parse(f"y ~ {_terms(slope, 'slope')}")
    if given is None:
        given = " + ".join(_union(index.terms, slopes.terms)) or "1"
    given = _terms(given, "given")
    conditioning = parse(f"y ~ {given}")
    if slopes.offsets or conditioning.offsets:
        raise InputError("An offset belongs in the formula, not in slope= or given=.")
    if not scores or len(set(scores)) < len(scores):
        raise InputError(f"scores needs one or more different columns, not {list(scores)}.")
    covariates = _columns([*index.terms, *slopes.terms, *conditioning.terms])
    if twice := sorted(set(scores) & {*covariates, *outcome} | covariates & set(outcome[-2:])):
        raise InputError(f"The column {twice[0]!r} can be only one of an outcome, a score and a covariate.")
    return Formulas(outcome, index, slopes, given)


def _terms(text: str, name: str) -> str:
    """The right side of a formula, which may be written with its ~."""
    if not isinstance(text, str):
        raise InputError(f'{name} is the right side of a formula, such as "s(age) + sex", not {text!r}.')
    return text.strip().removeprefix("~").strip()


def _union(index: Sequence[Declared], slope: Sequence[Declared]) -> Iterator[str]:
    """The index's terms, and what the slope's add to them."""
    yield from (_text(term) for term in index if term.variables)
    for term in slope:
        columns = _columns([term])
        if term.kind == "linear":
            is_new = columns and not any(columns <= _columns([other]) for other in index)
        else:
            is_new = not any(other.kind == term.kind and columns == _columns([other]) for other in index)
        has_free_line = term.kind == "smooth" and term.form not in ("levels", "process") and term.shrink is None
        if is_new and has_free_line and columns & _columns(index):
            yield _text(term).removesuffix(")") + ", shrink=True)"  # or its straight part would repeat the index's
        elif is_new:
            yield _text(term)


def _columns(terms: Sequence[Declared]) -> set[str]:
    variables = [variable for term in terms for variable in (*term.variables, term.by) if variable]
    return {column for variable in variables for column in columns_in(variable.column)}


def _text(term: Declared) -> str:
    if term.kind != "linear":
        return term.label
    return ":".join(map(_variable_text, term.variables))


def _variable_text(variable: Variable) -> str:
    is_plain = tree_of(variable.column) is None
    text = f"`{variable.column}`" if is_plain else variable.column
    if variable.degree:
        return f"poly({text}, {variable.degree})"
    if variable.categorical:
        return f"C({text})"
    return f"I({text})" if is_plain and variable.categorical is False else text
