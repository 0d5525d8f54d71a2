"""The syntax of EXFOR's exchange format: entries, subentries, bibliography and tables of 11-column fields."""

import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import IO, NamedTuple

import numpy as np

from torchcal.errors import InputError

_WIDTH = 11
_PER_RECORD = 6
_TEXT = _WIDTH * _PER_RECORD  # the columns after these only number the records
_LONGEST_LINE = 500
_MOST_FIELDS = 60
_WRAPPERS = {f"{end}{name}" for name in ("TRANS", "REQUEST", "LIB", "MASTER") for end in ("", "END")} | {"NOENTRY"}
_NUMBER = re.compile(r"([+-]?) *(\d+\.?\d*|\.\d+) *(?:(?:[ED] *([+-]?)|([+-])) *(\d+))?", re.ASCII | re.IGNORECASE)


class Column(NamedTuple):
    heading: str
    pointer: str
    unit: str
    values: np.ndarray  # NaN where blank; a single one if it is from COMMON


class Item(NamedTuple):
    """A keyword's coded information, such as "SPSDD,22987004", and the free text after it."""

    keyword: str
    pointer: str
    code: str
    text: str


@dataclass
class Subentry:
    number: str
    place: str
    date: str = ""
    items: list[Item] = field(default_factory=list)
    common: list[Column] = field(default_factory=list)
    data: list[Column] = field(default_factory=list)


@lru_cache(4096)  # energies and errors repeat from row to row
def fortran_number(text: str) -> float:
    """The E of an exponent may be left out, as in 1.5-3. A blank field is NaN."""
    if not (text := text.strip(" ")):
        return math.nan
    if match := _NUMBER.fullmatch(text):
        sign, digits, after_e, bare, exponent = match.groups("")
        if math.isfinite(value := float(f"{sign}{digits}e{after_e}{bare}{exponent or 0}")):
            return value
    raise ValueError(text)


def is_exfor(file: IO[str]) -> bool:
    start = file.read(4096).split(maxsplit=1)
    file.seek(0)
    return bool(start) and start[0] in _WRAPPERS | {"ENTRY"}


class Reader:
    def __init__(self, name: str, file: IO[str]) -> None:
        self.name = name
        self.file = file
        self.line_number = 0
        self.line = ""

    def subentries(self) -> Iterator[Subentry]:
        """Each with what its entry's first subentry says of all."""
        while keyword := self._keyword(None):
            if keyword not in _WRAPPERS:
                self._expect("ENTRY")
                yield from self._entry()

    def _entry(self) -> Iterator[Subentry]:
        first = None
        self._keyword("ENDENTRY")
        while (keyword := self._expect("SUBENT", "NOSUBENT", "ENDENTRY")) != "ENDENTRY":
            if keyword == "NOSUBENT":  # a number that is not in use
                self._keyword("ENDENTRY")
                continue
            subentry = self._subentry()
            if subentry.number.endswith("001"):
                first = subentry
            elif first is None or first.number[:5] != subentry.number[:5]:
                raise InputError(f"{subentry.place}: {subentry.number} lacks its subentry 001, which applies to it.")
            else:
                subentry.items = subentry.items + first.items
                subentry.common = subentry.common + first.common
                yield subentry

    def _subentry(self) -> Subentry:
        """Ends on the record after it."""
        subentry = Subentry(self.line[11:22].strip(), self._place(), _with_century(self.line[22:33].strip()))
        if not re.fullmatch(r"[0-9A-Z]\d{7}", subentry.number):
            raise self._error(f"{subentry.number!r} is not a subentry number")
        if self._keyword("BIB") in ("SUBENT", "NOSUBENT", "ENDENTRY") and subentry.number not in self.line:
            return subentry  # all that is left of a deleted one
        if self._expect("BIB", "NOBIB") == "BIB":
            subentry.items = self._bibliography()
        if self._section("COMMON"):
            subentry.common = self._table("ENDCOMMON")
        if not subentry.number.endswith("001") and self._section("DATA"):
            subentry.data = self._table("ENDDATA")
        if self._keyword("ENDSUBENT") == "NODATA":
            self._keyword("ENDSUBENT")
        self._expect("ENDSUBENT")
        self._keyword("ENDENTRY")
        return subentry

    def _section(self, name: str) -> bool:
        self._keyword(name)
        return self._expect(name, f"NO{name}") == name

    def _bibliography(self) -> list[Item]:
        items: list[tuple[str, str, list[str]]] = []
        keyword = ""
        pointer = ""
        depth = 0
        end = self.line_number + self._integer(2) + 1
        while not self._next("ENDBIB").startswith("ENDBIB"):
            name = self.line[:10].strip()
            mark = self.line[10].strip()
            text = self.line[11:].rstrip()
            if name in ("SUBENT", "ENDSUBENT", "COMMON", "NOCOMMON", "DATA") or not re.fullmatch(r"[A-Z-]*", name):
                self._expect("ENDBIB")
            if name:
                keyword = name
                pointer = ""
                depth = 0
            pointer = mark or pointer
            if name or mark or not items or (text.startswith("(") and not depth):
                items.append((keyword, pointer, []))
                depth = 0
            if depth or (not items[-1][2] and text.startswith("(")):
                depth = _closing(text, depth)[1]
            items[-1][2].append(text)
        if self.line_number != end:
            raise self._error(f"the count of records after BIB puts ENDBIB at line {end}")
        return [_item(keyword, pointer, " ".join(lines)) for keyword, pointer, lines in items]

    def _table(self, end: str) -> list[Column]:
        count = self._integer(1)
        stated = self._integer(2)
        if not 0 < count <= _MOST_FIELDS:
            raise self._error(f"a table cannot have {count} fields")
        records = math.ceil(count / _PER_RECORD)

        def row() -> Iterator[str]:
            """Starts on the record last read."""
            for record in range(records):
                line = self._next(end) if record else self.line
                used = _WIDTH * min(_PER_RECORD, count - record * _PER_RECORD)
                if line[used:].strip():
                    raise self._error(f"{line[used:].strip()!r} lies beyond the table's {count} fields")
                yield from (line[start : start + _WIDTH] for start in range(0, used, _WIDTH))

        self._next(end)
        headings = list(row())
        self._next(end)
        units = [unit.strip() for unit in row()]
        if not all(re.match(r"[+-]?[A-Za-z]", heading) for heading in headings) or not all(units):
            raise self._error(f"expected {count} headings and then {count} units, each in 11 columns")
        values = array("d")
        while not self._next(end).startswith(end) and len(values) <= stated * count:
            values.extend(map(self._number, row()))
        rows = len(values) // count
        # COMMON states its records and DATA its rows, though some programs write records there too.
        if not (rows == 1 if end == "ENDCOMMON" else stated in (rows, (rows + 2) * records)):
            raise self._error(f"the table's first record gives its length as {stated}, which these rows do not match")
        self._expect(end)
        table = np.array(values).reshape(rows, count).T
        return [Column(h[:10].strip(), h[10].strip(), u, v) for h, u, v in zip(headings, units, table, strict=True)]

    def _next(self, awaited: str | None) -> str:
        """The next record, or nothing at the end of the file if nothing is awaited."""
        line = self.file.readline(_LONGEST_LINE)
        if not line and awaited:
            raise self._error(f"the file ends before {awaited}")
        self.line_number += 1
        if len(line) == _LONGEST_LINE:
            raise self._error("this line is far longer than a record's 80 columns")
        self.line = line and line.rstrip("\n")[:_TEXT].ljust(_TEXT)
        return self.line

    def _keyword(self, awaited: str | None) -> str:
        while self._next(awaited).isspace():
            pass
        return self.line and (self.line[:10].strip() or "?")

    def _expect(self, *keywords: str) -> str:
        if (keyword := self.line[:10].strip()) not in keywords:
            raise self._error(f"expected {' or '.join(keywords)}, but found {self.line.strip()[:30]!r}")
        return keyword

    def _number(self, text: str) -> float:
        try:
            return fortran_number(text)
        except ValueError:
            raise self._error(f"{text.strip(' ')!r} is not a number. Each field must keep to its 11 columns") from None

    def _integer(self, position: int) -> int:
        text = self.line[_WIDTH * position : _WIDTH * (position + 1)].strip()
        if not re.fullmatch(r"[0-9]+", text):
            raise self._error(f"expected a count in columns {_WIDTH * position + 1}-{_WIDTH * (position + 1)}")
        return int(text)

    def _place(self) -> str:
        return f"{self.name}, line {self.line_number}"

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._place()}: {problem}.")


def _with_century(date: str) -> str:
    """Older files give YYMMDD, which would sort after a later YYYYMMDD."""
    return f"19{date}" if len(date) == len("YYMMDD") else date


def _closing(text: str, depth: int) -> tuple[int, int]:
    """Where the open parentheses close, and how many are still open."""
    for mark in re.finditer(r"[()]", text):
        depth += 1 if mark[0] == "(" else -1
        if not depth:
            return mark.start(), 0
    return len(text), depth


def _item(keyword: str, pointer: str, text: str) -> Item:
    if not text.startswith("("):
        return Item(keyword, pointer, "", text)
    end = _closing(text, 0)[0]
    return Item(keyword, pointer, text[1:end], text[end + 1 :])
