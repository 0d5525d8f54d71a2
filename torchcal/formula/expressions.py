"""Arithmetic on columns, such as log(x) or I(x / 100). The text is read into a tree, and never executed."""

import ast
import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from torchcal.errors import InputError

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "I": torch.clone,
    "abs": torch.abs,
    "cos": torch.cos,
    "exp": torch.exp,
    "log": torch.log,
    "log10": torch.log10,
    "log1p": torch.log1p,
    "log2": torch.log2,
    "sin": torch.sin,
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
}
_OPERATORS: dict[type, Callable[..., Tensor]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def column_name(node: ast.expr) -> str | None:
    """The column that a node names, if it does. A name that was in backticks has become a string."""
    match node:
        case ast.Name(id=name) | ast.Constant(value=str(name)):
            return name
        case ast.Attribute(value=ast.Name() | ast.Attribute() as start, attr=end):  # a name such as Sepal.Length
            return f"{column_name(start)}.{end}"
    return None


def tree_of(text: str) -> ast.expr | None:
    """That of a call such as log(x), or None for a plain name."""
    if not isinstance(text, str) or text.partition("(")[0] not in FUNCTIONS or not text.endswith(")"):
        return None
    try:
        return ast.parse(text, mode="eval").body
    except SyntaxError:
        return None


def evaluate(node: ast.expr, read: Callable[[str], Tensor]) -> Tensor:
    """`read(name)` gives a column."""
    match node:
        case ast.Name(id="pi"):
            return torch.tensor(math.pi, dtype=torch.float64)
        case ast.Constant(value=int(number) | float(number)):
            return torch.tensor(float(number), dtype=torch.float64)
        case ast.Call(func=ast.Name(id=function), args=[inner], keywords=[]) if function in FUNCTIONS:
            return FUNCTIONS[function](evaluate(inner, read))
        case ast.UnaryOp(op=op, operand=inner) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](evaluate(inner, read))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](evaluate(left, read), evaluate(right, read))
        case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _OPERATORS:
            value = evaluate(left, read)
            return _OPERATORS[type(op)](value, evaluate(right, read)).to(value.dtype)
    if (name := column_name(node)) is None:
        raise InputError(
            f"Cannot read {ast.unparse(node)}. A formula computes + - * / ^, comparisons and the functions "
            f"{', '.join(FUNCTIONS)}, each of one argument. Compute anything else as a column."
        )
    return read(name)


def columns_in(text: str) -> list[str]:
    """Those that an expression reads, or the plain name itself. It refuses an expression that cannot be computed."""
    names = []

    def note(name: str) -> Tensor:
        names.append(name)
        return torch.ones(())

    if (tree := tree_of(text)) is None:
        return [text]
    evaluate(tree, note)
    return names
