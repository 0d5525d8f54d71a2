"""Dates and times of day, and their distances from an origin."""

import re

import numpy as np
import pandas as pd

from torchcal.errors import InputError

_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "years": 365.25 * 86400}

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_CLOCK = r"[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]{1,9})?)?(?: ?[ap]m)?"
_ZONE = r"(?: ?(?:z|utc|[+-][0-9]{2}(?::?[0-9]{2})?))"
_AT = rf"(?:(?:t|,? ){_CLOCK}{_ZONE}?)?"
_YEAR_FIRST = re.compile(rf"[0-9]{{4}}(?:([-/.])[0-9]{{1,2}}\1[0-9]{{1,2}}{_AT}|-[0-9]{{2}})", re.I)
_YEAR_LAST = re.compile(rf"([0-9]{{1,2}})([-/.])([0-9]{{1,2}})\2([0-9]{{4}}|[0-9]{{2}})({_AT})", re.I)
_NAMED_MONTH = re.compile(
    rf"(?:[0-9]{{1,2}}[ -]{_MONTH}[ -](?:[0-9]{{2}}){{1,2}}|{_MONTH} [0-9]{{1,2}},? [0-9]{{4}}){_AT}", re.I
)
_TIME_OF_DAY = re.compile(r"([0-9]{1,6}):([0-5][0-9])(?::([0-5][0-9](?:[.,][0-9]{1,9})?))? ?([ap]m)?", re.I)
_IN_A_ZONE = re.compile(rf"{_CLOCK}{_ZONE}$", re.I)


class UnclearError(Exception):
    """The cell at this `place` in a column could mean more than one time, as the message says."""

    def __init__(self, place: int, cause: str) -> None:
        super().__init__(cause)
        self.place = place


def is_time(cell: str) -> bool:
    return any(form.fullmatch(cell) for form in (_YEAR_FIRST, _YEAR_LAST, _NAMED_MONTH, _TIME_OF_DAY))


def may_be_time(cell: str) -> bool:
    return re.search(rf"[0-9][:/][0-9]|\b{_MONTH}\b", cell, re.I) is not None


def parsed(cells: np.ndarray, date_format: str | None) -> np.ndarray:
    """NumPy's datetimes, or its timedeltas if there is no date. A cell that is neither gives NaT."""
    if date_format is not None:
        try:
            moments = _moments(list(cells), date_format)
        except (ValueError, re.error) as error:
            raise InputError(f"date_format={date_format!r} is not a format such as '%d/%m/%Y': {error}") from None
        has_date = re.search("%[YymbBdjxc]", date_format)
        return moments if has_date else moments - moments.astype("datetime64[D]")
    if _TIME_OF_DAY.fullmatch(next(filter(is_time, cells), "")):
        return _times_of_day(cells)
    dated = [place for place, cell in enumerate(cells) if is_time(cell)]
    without_zone = [place for place in dated if not _IN_A_ZONE.search(cells[place])]
    if 0 < len(without_zone) < len(dated):
        raise UnclearError(without_zone[0], "has no time zone, and others do. Give all of them one, or none")
    day_first, month_first = (_dates(cells, is_day_first) for is_day_first in (True, False))
    if np.isnat(day_first).sum() != np.isnat(month_first).sum():
        return min(day_first, month_first, key=lambda dates: np.isnat(dates).sum())
    if (differs := (day_first != month_first) & ~(np.isnat(day_first) & np.isnat(month_first))).any():
        raise UnclearError(
            int(differs.argmax()),
            'could have the day or the month first. Pass date_format="%d/%m/%Y" or the like, or write the year first',
        )
    return day_first


def _dates(cells: np.ndarray, is_day_first: bool) -> np.ndarray:
    """Each is put in a form that has one meaning, since pandas would guess the order anew for each."""
    texts: list[str | None] = []
    for place, cell in enumerate(cells):
        if match := _YEAR_LAST.fullmatch(cell):
            first, separator, second, year, time = match.groups()
            if len(year) == 2:
                raise UnclearError(place, 'could have the year first or last. Pass date_format="%d/%m/%y" or the like')
            day, month = (first, second) if is_day_first or separator == "." else (second, first)
            cell = f"{year}-{month}-{day}{time}"
        is_year_first = _YEAR_FIRST.fullmatch(cell) and int(re.split(r"\D", cell)[1]) <= 12
        texts.append(cell if is_year_first or _NAMED_MONTH.fullmatch(cell) else None)
    return _moments(texts, "mixed")


def _moments(texts: list[str | None], form: str) -> np.ndarray:
    moments = pd.to_datetime(pd.Series(texts, dtype=object), format=form, errors="coerce", utc=True)
    return moments.dt.tz_localize(None).to_numpy()


def _times_of_day(cells: np.ndarray) -> np.ndarray:
    seconds = np.full(len(cells), np.nan)
    for place, cell in enumerate(cells):
        if match := _TIME_OF_DAY.fullmatch(cell):
            hour, minute, second, half = match.groups()
            if second is None and int(hour) > 24:
                raise UnclearError(place, "could be hours and minutes, or minutes and seconds. Write h:mm:ss")
            hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
            seconds[place] = 3600 * hours + 60 * int(minute) + float((second or "0").replace(",", "."))
    day = _SECONDS["days"]
    if (wraps := np.diff(seconds) < -day / 2).any() and np.nanmax(seconds) <= day:
        raise UnclearError(int(wraps.argmax()) + 1, "could be on the next day. Add the dates, or sort the rows")
    return pd.to_timedelta(seconds, unit="s").to_numpy()


def elapsed(times: np.ndarray, unit: str | None = None, origin: str | None = None) -> tuple[np.ndarray, str, str]:
    """As numbers, with their unit and origin: by default days from the first date, or seconds from 00:00:00."""
    has_date = times.dtype.kind == "M"
    unit = unit or ("days" if has_date else "seconds")
    if unit not in _SECONDS:
        raise InputError(f"time_unit is one of {list(_SECONDS)}, not {unit!r}.")
    if np.isnat(times).any():
        raise InputError(f"The date or time in row {np.isnat(times).argmax()} is missing. Remove that row.")
    origin = str(origin or (pd.Timestamp(times.min()) if has_date else "00:00:00"))
    try:
        (start,) = parsed(np.array([origin], dtype=object), None)
    except UnclearError as error:
        raise InputError(f"time_origin={origin!r} {error}.") from None
    if start.dtype.kind != times.dtype.kind or np.isnat(start):
        raise InputError(
            f"time_origin must be written like {'2024-02-27' if has_date else '08:30:00'}, not {origin!r}."
        )
    return (times - start) / np.timedelta64(1, "s") / _SECONDS[unit], unit, origin
