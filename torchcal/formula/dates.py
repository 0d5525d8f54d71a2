"""Dates, times and durations as numbers. The unit is the day, and dates count from 1970-01-01 in UTC."""

import pandas as pd

from torchcal.errors import InputError

_DAY = pd.Timedelta(days=1)
_ISO = r"\s*\d{4}-\d\d-\d\d([ T]\d\d?:\d\d.*)?\s*"
_CLOCK = r"\s*\d\d?:\d\d(:\d\d(\.\d+)?)?\s*"
_AMBIGUOUS = r"\s*(\d\d?[/.-]\d\d?[/.-]\d{4}|\d\d?/\d\d?/\d\d|\d{4}/\d\d?/\d\d?)( .*)?\s*"


def in_days(series: pd.Series, name: str) -> pd.Series | None:
    """None unless the column holds dates, times of day or durations, as objects or as ISO text."""
    kind = pd.api.types.infer_dtype(series)
    if kind == "period":
        series = pd.Series(pd.PeriodIndex(series).to_timestamp())
    elif kind == "string" and len(series):
        return _from_text(series, name)
    elif kind == "time":
        return pd.to_timedelta(series.map(lambda time: time.replace(tzinfo=None).isoformat())) / _DAY
    elif kind in ("timedelta", "timedelta64"):
        return pd.to_timedelta(series) / _DAY
    elif kind not in ("date", "datetime", "datetime64"):
        return None
    return _since_1970(pd.to_datetime(series, utc=True))


def _since_1970(moments: pd.Series) -> pd.Series:
    return (moments - pd.Timestamp("1970-01-01", tz="UTC").as_unit("s")) / _DAY.as_unit("s")


def _from_text(series: pd.Series, name: str) -> pd.Series | None:
    texts = pd.Series(series.unique())
    remedy = f"Convert it with pandas.to_datetime, or write C({name}) if they are labels."
    if texts.str.fullmatch(_CLOCK).all():
        clock = series.str.strip()
        return pd.to_timedelta(clock.where(clock.str.count(":") == 2, clock + ":00")) / _DAY
    if texts.str.fullmatch(_ISO).mean() > 0.5:
        moments = pd.to_datetime(series.str.strip(), format="ISO8601", utc=True, errors="coerce")
        if moments.isna().any():
            raise InputError(f"The column {name!r} holds dates, and also {series[moments.isna()].iloc[0]!r}. {remedy}")
        return _since_1970(moments)
    if texts.str.fullmatch(_AMBIGUOUS).mean() > 0.5:
        raise InputError(f"The column {name!r} holds dates as text, such as {texts[0]!r}. {remedy}")
    return None
