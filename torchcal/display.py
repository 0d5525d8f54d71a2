"""How results show themselves: as text at a prompt, and as HTML in a notebook."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

# Without these classes a notebook would typeset a label that has dollar signs.
_PLAIN = '<div class="tex2jax_ignore mathjax_ignore">{}</div>'


class Report(NamedTuple):
    """Some lines, a table whose first row and first column are headings, and more lines."""

    lines: Sequence[str]
    table: Sequence[Sequence[str]] = ()
    footer: Sequence[str] = ()

    def text(self) -> str:
        if not self.table:
            return "\n".join([*self.lines, *self.footer])
        first, *widths = (max(map(len, column)) for column in zip(*self.table, strict=True))
        rows = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in self.table]
        return "\n".join([*self.lines, "", *rows, *self.footer])

    def html(self) -> str:
        title, *others = self.lines
        parts = [f"<p><strong>{escape(title)}</strong></p>", _tagged("p", others)]
        if self.table:
            headings, *rows = self.table
            body = "".join(f"<tr>{_tagged('th', row[:1])}{_tagged('td', row[1:])}</tr>" for row in rows)
            parts.append(f"<table><thead><tr>{_tagged('th', headings)}</tr></thead><tbody>{body}</tbody></table>")
        return _PLAIN.format("".join([*parts, _tagged("p", self.footer)]))


class Reported:
    """A result that shows itself as its `_report`."""

    def _report(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._report().text()

    def _repr_html_(self) -> str:
        return self._report().html()


def preformatted(text: str) -> str:
    return _PLAIN.format(_tagged("pre", [text]))


def to_precision(value: float, sd: float) -> str:
    """With the digits that its standard deviation warrants, and two more."""
    digits = 3
    while digits < 15 and abs(value) >= sd * 10 ** (digits - 3) > 0:
        digits += 1
    return f"{value:.{digits if sd > 0 else 6}g}"


def _tagged(tag: str, texts: Sequence[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
