"""Rank-normalised split R-hat and bulk effective size (Vehtari et al., 2021), for thousands of columns at once.

They are ArviZ's figures, which take it milliseconds a column. Arrays are (chain, draw, column).
"""

from collections.abc import Iterator

import numpy as np
from scipy import fft, special

_NUMBERS_AT_ONCE = 2**17  # which stay in the cache
_SHORTEST = 4  # draws


def rhat_and_ess(chains: np.ndarray, superchains: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Of each column. Both are NaN for one that has a NaN. R-hat is nested if so many `superchains` lie end to end."""
    count, length, columns = chains.shape
    if length < _SHORTEST:
        return np.full(columns, np.nan), np.full(columns, np.nan)
    size = 2 * count * (length // 2)
    # Blom's score of each whole or half rank, since ties share the mean of theirs.
    scores = special.ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))
    found = []
    with np.errstate(invalid="ignore", divide="ignore"):
        for halves in _halves(chains):
            bulk, median = _normal_scores(halves, scores)
            tails, _ = _normal_scores(np.abs(halves - median[:, None, None]), scores)
            both = np.fmax(_rhat(bulk, superchains), _rhat(tails, superchains)), _ess(bulk)
            found.append(np.where(np.isnan(halves).any((1, 2)), np.nan, both))
    rhat, ess = np.concatenate(found, 1)
    return rhat, ess


def suspects(chains: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` columns that are likeliest to fail, from the spread of their means, for a tenth of the work."""
    stretches = max(1, 128 // len(chains))
    measures = []
    with np.errstate(invalid="ignore", divide="ignore"):
        for halves in _halves(chains):
            halves -= halves.mean((1, 2), keepdims=True)
            parts = min(stretches, halves.shape[2])
            short = halves[..., : halves.shape[2] // parts * parts].reshape(len(halves), parts * halves.shape[1], -1)
            tails = np.abs(halves)
            measures.append([x.mean(2).var(1) / x.var((1, 2)) for x in (short, halves, tails)])
    return np.unique(np.concatenate(measures, 1).argsort(1)[:, -(count // 3) :])


def kurtosis_of(chains: np.ndarray) -> np.ndarray:
    squares = (np.square(halves - halves.mean((1, 2), keepdims=True)) for halves in _halves(chains))
    with np.errstate(all="ignore"):
        return np.concatenate([np.square(x).mean((1, 2)) / x.mean((1, 2)) ** 2 for x in squares])


def _halves(chains: np.ndarray) -> Iterator[np.ndarray]:
    """Copies of some columns at a time, as (column, half of a chain, draw)."""
    count, length, columns = chains.shape
    half = length // 2
    step = max(8, _NUMBERS_AT_ONCE // (count * length))
    for start in range(0, columns, step):
        some = chains[..., start : start + step]
        yield np.concatenate([some[:, :half], some[:, -half:]]).transpose(2, 0, 1).astype(float, order="C")


def _normal_scores(halves: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Also each column's median."""
    columns = halves.reshape(len(halves), -1)
    size = columns.shape[1]
    order = columns.argsort(1) + size * np.arange(len(columns))[:, None]
    ascending = columns.take(order)
    is_first = np.ones(columns.shape, dtype=bool)
    is_first[:, 1:] = ascending[:, 1:] != ascending[:, :-1]
    firsts = np.flatnonzero(is_first)
    ties = np.diff(firsts, append=columns.size)
    result = np.empty(columns.size)
    result[order.ravel()] = scores[2 * (firsts % size) + ties - 1].repeat(ties)
    return result.reshape(halves.shape), (ascending[:, size // 2 - 1] + ascending[:, size // 2]) / 2


def _rhat(halves: np.ndarray, superchains: int | None) -> np.ndarray:
    columns, _, length = halves.shape
    within = halves.var(2, ddof=1).mean(1)
    if superchains:
        means = halves.mean(2).reshape(columns, 2, superchains, -1)
        within += means.var((1, 3), ddof=1).mean(1)
        return np.sqrt(1 + means.mean((1, 3)).var(1, ddof=1) / within)
    return np.sqrt((length - 1) / length + halves.mean(2).var(1, ddof=1) / within)


def _ess(halves: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence of the sums of pairs of autocorrelations."""
    columns, count, length = halves.shape
    means = halves.mean(2, keepdims=True)
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(halves - means, padded)
    covariance = fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(1), padded)[:, :length] / length
    variance = covariance[:, :1] + means.var(1, ddof=1)
    correlation = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / variance
    correlation[:, 0] = 1

    most = max(0, (length - 3) // 2)
    pairs = correlation[:, : 2 * most + 2].reshape(columns, -1, 2).sum(2)
    is_counted = np.logical_and.accumulate(pairs[:, :most] > 0, 1)
    total = (np.minimum.accumulate(pairs[:, :most], 1) * is_counted).sum(1)
    # Half of the next pair lessens the variance for chains that alternate.
    rows = np.arange(columns)
    last = is_counted.sum(1)
    rest = correlation[rows, 2 * last]
    time = -1 + 2 * total + np.where((rest > 0) | (pairs[rows, last] >= 0), rest, 0)
    size = count * length
    return np.where(np.ptp(halves, axis=(1, 2)) > 0, size / np.maximum(time, 1 / np.log10(size)), size)
