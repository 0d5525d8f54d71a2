"""Reads a model formula. Formulaic splits it into terms; no text in it is ever executed."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, NamedTuple

import formulaic
from formulaic.parser.types import Factor

from torchcal.errors import InputError, brief
from torchcal.formula.expressions import FUNCTIONS, column_name, columns_in

_OF_SPLINES = ("k", "by", "bs", "cyclic", "period", "shrink")
_OPTIONS = {
    "s": (*_OF_SPLINES, "monotone", "m"),
    "te": _OF_SPLINES,
    "ti": _OF_SPLINES,
    "gp": ("k", "by", "kernel"),
    "re": ("by",),
}
# mgcv's and scam's names for a basis, as one of ours and the options that they imply.
_ALIASES: dict[str, tuple[str, dict[str, object]]] = {
    "cs": ("cr", {"shrink": True}),
    "ts": ("tp", {"shrink": True}),
    "mpi": ("bs", {"monotone": "increasing"}),
    "mpd": ("bs", {"monotone": "decreasing"}),
}
_SPLINES = ("bs", "cc", "cr", "tp", "ps")
_DEFAULT_K = {"s": 10, "te": 5, "ti": 5, "ad": 40}  # as in mgcv
_MOST_ISOTROPIC_COLUMNS = 4
_MOST_DEGREE = 20
_MOST_TERMS = 10_000
_DEEPEST = 50  # brackets
_MOST_FUNCTIONS = 10_000  # in one term
_PAIRS = ("cbind", "Surv")
_GRAMMAR = (
    f"A formula takes column names, C(), {'(), '.join(_OPTIONS)}(), poly(), offset() and the functions "
    f"{', '.join(FUNCTIONS)}. Compute anything else as a column."
)
# What to write in place of a function, a basis or an option of mgcv's.
_INSTEAD = {
    "s": "A smooth stands alone. For a curve for each level, write f + s(x, by=f).",
    "t2": "Use te().",
    "gp": "a Gaussian process is gp(x), as a term of its own.",
    "sz": "for the levels' departures from one curve, write s(x) + f + s(x, by=f).",
    "fx": "For a curve without a penalty, use poly().",
    "id": "The curves of by= have pooled smoothness already. For one smoothness, write s(x, g, bs='fs').",
    "d": "Each column is a margin of its own.",
    "sp": "To hold smoothing parameters, use reml(..., select=False).",
}


class Variable(NamedTuple):
    column: str  # or an expression, such as "log(x)"
    categorical: bool | None = None  # None leaves it to the column's type
    degree: int = 0  # of poly()


@dataclass(frozen=True)
class Declared:
    """One term. `k`, `period` and `splines` have an entry for each variable; a period is False, True or a length.

    A smooth's `form` is a product of splines, that product without the functions of fewer columns, curves for the
    levels of a random factor, or one of two radial bases. Those have a single k, or none for their default.
    """

    label: str
    kind: Literal["linear", "smooth", "random"]
    variables: tuple[Variable, ...]
    by: Variable | None = None
    k: tuple[int, ...] = ()
    period: tuple[bool | float, ...] = ()
    shrink: bool | None = None
    splines: tuple[str, ...] = ()
    form: Literal["product", "interaction", "levels", "isotropic", "process"] = "product"
    monotone: int = 0  # the sign of the slope
    penalties: int = 5  # of an adaptive smooth
    order: int = 2  # of the derivative that is penalised in the curves of levels
    kernel: str = "matern"


class Formula(NamedTuple):
    response: str
    terms: list[Declared]  # the intercept is a linear term of no variables
    offsets: list[str]
    pair: str = ""  # "cbind" or "Surv", of the response and the `second` column
    second: str = ""


def parse(text: str, *, pairs: bool = False) -> Formula:
    """With `pairs`, the left side may be cbind(successes, failures) or Surv(time, event)."""
    _refuse_habits(text)
    try:
        return _parsed(text, pairs)
    except InputError:
        raise
    except Exception as error:  # formulaic and Python's own parser each fail in many ways
        raise InputError(f"Cannot read the formula {text[:200]!r}: {brief(error)}") from error


def _parsed(text: str, pairs: bool) -> Formula:
    # In Python ^ binds less tightly than +.
    spelling = {"^": "**", "as.factor(": "factor("}
    parsed: Any = formulaic.Formula(
        re.sub(r"`[^`]*`|\^|\bas\.factor\(", lambda found: spelling.get(found[0], found[0]), text)
    )
    if not all(isinstance(getattr(parsed, side, None), formulaic.SimpleFormula) for side in ("lhs", "rhs")):
        raise InputError(f"A formula looks like 'y ~ s(x) + re(g) + z', not {text!r}.")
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
            terms.append(Declared(label, "linear", tuple(_linear_variable(node, label) for node in nodes)))
    if not terms:
        raise InputError(f"The formula {text!r} has no term to fit.")
    terms.sort(key=lambda term: term.kind != "linear")

    match [_tree(factor) for term in parsed.lhs for factor in term.factors]:
        case [ast.Call(func=ast.Name(id=pair), args=[first, second], keywords=[])] if pairs and pair in _PAIRS:
            return Formula(_variable(first, text).column, terms, offsets, pair, _variable(second, text).column)
        case [node] if not isinstance(node, ast.Call) or _function(node) in FUNCTIONS:
            if (response := _variable(node, text).column) and columns_in(response):
                return Formula(response, terms, offsets)
    raise InputError(f"The left side of {text!r} must be one column's name, or a function of it such as log(y).")


def _refuse_habits(text: str) -> None:
    """Forms from other languages, which this one would misread."""
    if not isinstance(text, str):
        raise InputError(f"A formula is text, such as 'y ~ s(x)', not a {type(text).__name__}.")
    plain = re.sub("`[^`]*`", "_", text)
    if re.search(r"\([^()]*\|[^()]*\)", plain):
        raise InputError(f"In {text!r}: write re(g) for (1|g), and re(g, by=x) for a random slope.")
    if re.search(r"[~+-]\s*\.\s*($|[+-])", plain):
        raise InputError(f"In {text!r}: a dot does not stand for the other columns. Name them.")
    plain = _outside_calls(plain).replace("**", "^")
    if re.search(r"\w\s*\^", plain):
        raise InputError(f"A power of a column in {text!r} would mean the column itself. Write I(x^2), or use s().")
    if re.search(r"\^(?!\s*[1-4](?![\w.]))", plain) or _most_terms(iter(re.findall(r"[\w.]+|\S", plain))) > _MOST_TERMS:
        raise InputError(f"{text[:200]!r} is too large. A power is from 1 to 4, and the limit is {_MOST_TERMS} terms.")


def _most_terms(tokens: Iterator[str], depth: int = 0) -> int:
    """A bound on what the formula expands to, up to the next closing bracket."""
    total = 0
    product = 1
    last = 1
    for token in tokens:
        if token in ")+-~":
            total += product * last
            product = 1
            last = 1
            if token == ")" and depth:
                break
        elif token == "^":
            last = min(last, _MOST_TERMS) ** int(next(tokens))
        elif token in "*:/%":
            product = min(product * (last + (token != ":")), _MOST_TERMS**2)
        elif depth > _DEEPEST:
            last = _MOST_TERMS
        else:
            last = _most_terms(tokens, depth + 1) if token == "(" else 1
    else:
        total += product * last
    return total


def _outside_calls(text: str) -> str:
    """Without the arguments of its functions."""
    kept = ""
    depth = 0
    for character in text:
        if depth or (character == "(" and re.match(r"\w", kept[-1:])):
            depth += (character == "(") - (character == ")")
        else:
            kept += character
    return kept


def _tree(factor: Factor) -> ast.expr:
    if factor.eval_method.value == "lookup":
        return ast.Constant(factor.expr)
    return ast.parse(re.sub("`([^`]*)`", lambda quoted: repr(quoted[1]), factor.expr), mode="eval").body


def _function(call: ast.Call) -> str:
    return call.func.id if isinstance(call.func, ast.Name) else ""


def _variable(node: ast.expr, label: str) -> Variable:
    if (name := column_name(node)) is not None:
        return Variable(name)
    match node:
        case ast.Call(func=ast.Name(id="C" | "factor"), args=[inner], keywords=[]):
            return Variable(_variable(inner, label).column, True)
        case ast.Call(func=ast.Name(id="I"), args=[inner], keywords=[]) if name := column_name(inner):
            return Variable(name, False)
        case ast.Call() if _function(node) not in FUNCTIONS:
            raise InputError(f"Cannot read the term {label}. {_INSTEAD.get(_function(node), _GRAMMAR)}")
    text = ast.unparse(node) if isinstance(node, ast.Call) else f"I({ast.unparse(node)})"
    if not columns_in(text):
        raise InputError(f"Cannot read the term {label}: {ast.unparse(node)} has no column in it.")
    return Variable(text, False)


def _linear_variable(node: ast.expr, label: str) -> Variable:
    if not isinstance(node, ast.Call) or _function(node) != "poly":
        return _variable(node, label)
    match [*node.args, *(keyword.value if keyword.arg == "degree" else None for keyword in node.keywords)]:
        case [ast.expr() as inner, ast.Constant(value=int(degree))] if 1 <= degree <= _MOST_DEGREE:
            return Variable(_variable(inner, label).column, False, degree)
    raise InputError(f"In {label}: write poly(x, degree), up to {_MOST_DEGREE}. For plain powers, write x + I(x^2).")


def _literal(node: ast.expr) -> object:
    """An option's value, as Python or R writes it."""
    match node:
        case ast.Name(id="TRUE" | "FALSE" as word):
            return word == "TRUE"
        case ast.Call(func=ast.Name(id="c"), args=items, keywords=[]) | ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(_literal, items))
    return ast.literal_eval(node)


def _options(call: ast.Call, label: str) -> dict[str, Any]:
    function = _function(call)
    options: dict[str, Any] = {}
    for keyword in call.keywords:
        if keyword.arg not in _OPTIONS[function]:
            advice = _INSTEAD.get(str(keyword.arg), f"{function}() takes {', '.join(_OPTIONS[function])}.")
            raise InputError(f"{label} has an unknown option {keyword.arg}. {advice}")
        if keyword.arg == "by":
            options["by"] = _variable(keyword.value, label)
        elif keyword.arg == "kernel":
            options["kernel"] = column_name(keyword.value)
        else:
            try:
                options[keyword.arg] = _literal(keyword.value)
            except (ValueError, TypeError) as error:
                raise InputError(f"Cannot read {keyword.arg}= in {label}. Write its value out.") from error
    if options.get("k") == -1:  # mgcv's word for the default
        del options["k"]
    if options.get("bs") in ("gp", "sz"):
        raise InputError(f"In {label}: {_INSTEAD[options['bs']]}")
    if isinstance(name := options.get("bs"), str) and name in _ALIASES:
        options = _ALIASES[name][1] | options | {"bs": _ALIASES[name][0]}
    return options


def _special(call: ast.Call, label: str) -> Declared:
    function = _function(call)
    variables = tuple(_variable(node, label) for node in call.args)
    options = _options(call, label)
    name = "re" if function == "re" else options.get("bs")
    term = Declared(label, "smooth", variables, options.get("by"))

    def allow(*names: str) -> None:
        if others := set(options) - {"bs", *names}:
            raise InputError(f"In {label}: this kind of term has no option {others.pop()}=. It takes {names}.")

    if not variables or len({variable.column for variable in variables}) < len(variables):
        raise InputError(f"In {label}: give one or more different columns.")
    if name == "re":
        allow("by")
        if len(variables) > (1 if function == "re" else 2):
            raise InputError(f"In {label}: a random slope is re(g, by=x), and nested factors are s(f, g, bs='re').")
        return replace(term, kind="random")
    if function == "gp":
        if (kernel := options.get("kernel", term.kernel)) is None:
            raise InputError(f"In {label}: kernel= is a name. Give the kernel itself to GAM(..., kernels={{name: k}}).")
        return replace(term, form="process", k=_single_k(label, options), kernel=kernel)
    if function == "s" and name == "fs":
        allow("k", "m")
        if len(variables) != 2 or options.get("m", 2) not in (1, 2):
            raise InputError(f"In {label}: bs='fs' takes a number and a factor, as in s(x, g, bs='fs'). m= is 1 or 2.")
        k = _single_k(label, options) or (_DEFAULT_K["s"],)
        return replace(term, form="levels", k=k, period=(False,), splines=("bs",), order=int(options.get("m", 2)))
    if function == "s" and len(variables) > 1:
        allow("k", "by", "shrink")
        if name not in (None, "tp") or len(variables) > _MOST_ISOTROPIC_COLUMNS:
            raise InputError(
                f"In {label}: s() of 2 to {_MOST_ISOTROPIC_COLUMNS} columns is a thin plate spline. Or use te()."
            )
        return replace(term, form="isotropic", k=_single_k(label, options), shrink=_shrink(label, options))
    return _of_splines(term, function, options)


def _of_splines(term: Declared, function: str, options: dict[str, Any]) -> Declared:
    label = term.label
    count = len(term.variables)

    def each(name: str, default: object, valid: Callable[[object], bool], rule: str) -> tuple[Any, ...]:
        value = options.get(name, default)
        values = value if isinstance(value, tuple) else (value,) * count
        if len(values) != count or not all(map(valid, values)):
            raise InputError(f"In {label}: {name}= is {rule}, for all the term's columns or one for each.")
        return values

    known = (*_SPLINES, "ad") if function == "s" else _SPLINES
    splines = each("bs", "bs", lambda name: name in known, f"one of {', '.join([*known, *_ALIASES])}, fs or re")
    is_adaptive = splines == ("ad",)
    k = each("k", _DEFAULT_K["ad" if is_adaptive else function], _is_k, "a whole number of 3 or more")
    if prod(k) > _MOST_FUNCTIONS:
        raise InputError(f"In {label}: k= gives {prod(k)} functions, above the limit of {_MOST_FUNCTIONS}.")
    cyclic = each("cyclic", False, lambda c: isinstance(c, bool), "True or False")
    period = each("period", None, _is_period, "the length of one cycle")
    periods = tuple(p or c or name == "cc" for p, c, name in zip(period, cyclic, splines, strict=True))
    if any(p and name not in ("bs", "cc", "cr") for p, name in zip(periods, splines, strict=True)):
        raise InputError(f"In {label}: a cyclic smooth is a cubic spline. Leave out bs=.")
    signs = {None: 0, "increasing": 1, "decreasing": -1}
    (monotone, *_) = each("monotone", None, lambda word: word in list(signs), "'increasing' or 'decreasing'")
    if monotone and any(periods):
        raise InputError(f"In {label}: a cyclic smooth cannot be {monotone}.")
    penalties = options.get("m", term.penalties)
    if "m" in options and not (is_adaptive and isinstance(penalties, int) and 2 <= penalties <= k[0] - 2):
        raise InputError(f"In {label}: m= is for bs='fs', and for bs='ad', where it is from 2 to k − 2.")
    return replace(
        term,
        form="interaction" if function == "ti" else "product",
        k=k,
        period=periods,
        splines=splines,
        shrink=_shrink(label, options),
        monotone=signs[monotone],
        penalties=penalties,
    )


def _single_k(label: str, options: dict[str, Any]) -> tuple[int, ...]:
    if "k" in options and not _is_k(options["k"]):
        raise InputError(f"In {label}: k= is one whole number of 3 or more.")
    return (options["k"],) if "k" in options else ()


def _shrink(label: str, options: dict[str, Any]) -> bool | None:
    if not isinstance(options.get("shrink", True), bool):
        raise InputError(f"In {label}: shrink= is True or False.")
    return options.get("shrink")


def _is_k(value: object) -> bool:
    return isinstance(value, int) and value >= 3


def _is_period(value: object) -> bool:
    return value is None or (isinstance(value, int | float) and not isinstance(value, bool) and value > 0)
