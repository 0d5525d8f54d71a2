"""Reads a model formula. Formulaic splits it into terms; no text in it is ever executed."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor

from torchcal.errors import InputError

_OPTIONS = {
    "s": ("k", "by", "bs", "cyclic", "period", "shrink"),
    "te": ("k", "by", "cyclic", "period", "shrink"),
    "re": ("by",),
}
_GRAMMAR = "A formula takes column names, C(column), s(), te(), re() and offset(). Compute anything else as a column."


class Variable(NamedTuple):
    column: str
    categorical: bool | None = None  # None leaves it to the column's type


@dataclass(frozen=True)
class Declared:
    """One term. `k` and `period` have an entry for each variable; a period is False, True or a length."""

    label: str
    kind: Literal["linear", "smooth", "random"]
    variables: tuple[Variable, ...]
    by: Variable | None = None
    k: tuple[int, ...] = ()
    period: tuple[bool | float, ...] = ()
    shrink: bool | None = None


class Formula(NamedTuple):
    response: str
    terms: list[Declared]  # the intercept is a linear term of no variables
    offsets: list[str]


def parse(text: str) -> Formula:
    _refuse_habits(text)
    try:
        parsed: Any = formulaic.Formula(text)
    except (FormulaicError, SyntaxError) as error:
        raise InputError(f"Cannot read the formula {text!r}: {str(error).splitlines()[0]}") from error
    if not all(isinstance(getattr(parsed, side, None), formulaic.SimpleFormula) for side in ("lhs", "rhs")):
        raise InputError(f"A formula looks like 'y ~ s(x) + re(g) + z', not {text!r}.")
    response = [factor for term in parsed.lhs for factor in term.factors]
    if len(response) != 1 or response[0].eval_method.value != "lookup":
        raise InputError(f"The left side of {text!r} must be one column's name.")
    terms = []
    offsets = []
    for term in parsed.rhs:
        label = str(term)
        nodes = [_tree(factor) for factor in term.factors]
        call = nodes[0] if len(nodes) == 1 and isinstance(nodes[0], ast.Call) else None
        if label == "1":
            terms.append(Declared("Intercept", "linear", ()))
        elif call and _function(call) == "offset" and len(call.args) == 1 and not call.keywords:
            offsets.append(_variable(call.args[0], label).column)
        elif call and _function(call) in _OPTIONS:
            terms.append(_special(call, label))
        else:
            terms.append(Declared(label, "linear", tuple(_variable(node, label) for node in nodes)))
    if not terms:
        raise InputError(f"The formula {text!r} has no term to fit.")
    return Formula(response[0].expr, sorted(terms, key=lambda term: term.kind != "linear"), offsets)


def _refuse_habits(text: str) -> None:
    """Forms from other languages, which this one would misread."""
    plain = re.sub("`[^`]*`", "_", str(text))
    if re.search(r"\w\s*(\^|\*\*)", plain):
        raise InputError(f"A power of a column in {text!r} would mean the column itself. Use s(), or make it a column.")
    if re.search(r"\([^()]*\|[^()]*\)", plain):
        raise InputError(f"In {text!r}: write re(g) for (1|g), and re(g, by=x) for a random slope.")


def _tree(factor: Factor) -> ast.expr:
    if factor.eval_method.value == "lookup":
        return ast.Name(factor.expr)
    return ast.parse(re.sub("`([^`]*)`", lambda quoted: repr(quoted[1]), factor.expr), mode="eval").body


def _function(call: ast.Call) -> str:
    return getattr(call.func, "id", "")


def _variable(node: ast.expr, label: str) -> Variable:
    match node:
        case ast.Name(id=column) | ast.Constant(value=str(column)):
            return Variable(column)
        case ast.Attribute(value=ast.Name() | ast.Attribute() as start, attr=end):  # a name such as Sepal.Length
            return Variable(f"{_variable(start, label).column}.{end}")
        case ast.Call(func=ast.Name(id="C" | "factor" | "I" as wrapper), args=[inner], keywords=[]):
            return Variable(_variable(inner, label).column, wrapper != "I")
    raise InputError(f"Cannot read the term {label}. {_GRAMMAR}")


def _special(call: ast.Call, label: str) -> Declared:
    function = _function(call)
    variables = tuple(_variable(node, label) for node in call.args)
    options: dict[str, Any] = {}
    for keyword in call.keywords:
        if keyword.arg not in _OPTIONS[function]:
            raise InputError(f"{label} has an unknown option {keyword.arg}. {function}() takes {_OPTIONS[function]}.")
        try:
            options[keyword.arg] = (
                _variable(keyword.value, label) if keyword.arg == "by" else ast.literal_eval(keyword.value)
            )
        except ValueError as error:
            raise InputError(f"Cannot read {keyword.arg}= in {label}. Write its value out. {_GRAMMAR}") from error
    if (len(variables) < 2) if function == "te" else (len(variables) != 1):
        raise InputError(
            f"In {label}: s() and re() take one column and te() two or more. A random slope is re(g, by=x)."
        )
    if (basis := options.get("bs", "bs")) not in ("bs", "cc", "re"):
        raise InputError(f"In {label}: bs= is 'bs' (B-splines, the default), 'cc' (cyclic) or 're' (random effect).")
    term = Declared(label, "random", variables, options.get("by"))
    if function == "re" or basis == "re":
        if set(options) - {"by", "bs"}:
            raise InputError(f"In {label}: a random effect has no option but by=.")
        return term

    def each(name: str, default: object, valid: Callable[[object], bool], rule: str) -> tuple[Any, ...]:
        value = options.get(name, default)
        values = tuple(value) if isinstance(value, tuple | list) else (value,) * len(variables)
        if len(values) != len(variables) or not all(map(valid, values)):
            raise InputError(f"In {label}: {name}= is {rule}, for all the term's columns or one for each.")
        return values

    k = each("k", 10 if function == "s" else 5, lambda k: isinstance(k, int) and k >= 3, "a whole number of 3 or more")
    cyclic = each("cyclic", basis == "cc", lambda c: isinstance(c, bool), "True or False")
    period = each("period", None, _is_period, "the length of one cycle")
    if not isinstance(options.get("shrink", True), bool):
        raise InputError(f"In {label}: shrink= is True or False.")
    periods = tuple(p or c for p, c in zip(period, cyclic, strict=True))
    return replace(term, kind="smooth", k=k, period=periods, shrink=options.get("shrink"))


def _is_period(value: object) -> bool:
    return value is None or (isinstance(value, int | float) and not isinstance(value, bool) and value > 0)
