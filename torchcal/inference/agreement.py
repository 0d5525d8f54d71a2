"""Compares the two halves of a run's chains, which in a tempered fit are independent populations."""

from typing import NamedTuple

import numpy as np

from torchcal.inference.mixing import kurtosis_of

_BATCHES = 32
_SIGNIFICANT = 4.5  # standard errors
_GROSS_MOMENT = 0.25  # in standard deviations for a mean, and as a fraction for a width
_GROSS_LOG_Z = 0.1
_WIDTH_VARIANCE = 2.5  # relative, times the effective sample size
_DISTANT = 4.0  # standard deviations
_FEWEST_VISITS = 4
_STRAY = 6.0  # standard deviations. A nearer mode must be large to move a width, and so is visited often
_SUSPECT_KURTOSIS = 5.0  # a mode that is distant, and moves a width by a twentieth, gives more
_LONG_TAIL = 2.2  # interquartile ranges from the median to the 2% point. A normal has 1.5, and an exponential 2.9


def _batch_moments(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Means of u and u²/2 as (population, batch, moment, column), with u standardised; and the kurtosis."""
    rows = theta.reshape(2, -1, theta.shape[-1]).astype(float)
    u = (rows - rows.mean((0, 1))) / np.maximum(rows.std((0, 1)), 1e-300)
    batches = np.array_split(np.stack([u, u * u / 2], 2), min(_BATCHES, rows.shape[1]), axis=1)
    return np.stack([batch.mean(1) for batch in batches], 1), np.square(u * u).mean((0, 1))


def unwrapped(theta: np.ndarray, is_angle: np.ndarray) -> np.ndarray:
    """With each angle measured from its mean direction, so that the far side of its cut is not a distant mode."""
    if not is_angle.any():
        return theta
    phases = np.exp(1j * theta[..., is_angle])
    theta = theta.copy()
    theta[..., is_angle] = np.angle(phases * phases.mean((0, 1)).conj())
    return theta


def width_shortfall(theta: np.ndarray, ess: float) -> np.ndarray:
    """By what factor the chains must grow for each width to be known well, which ranks cannot tell of a long tail.

    That is to 2.5% at an `ess` of 4000. A long tail may have no width, so there it is enough to know it as well as
    `ess` independent draws would. A small distant mode gets no such allowance, since more draws do settle it.
    """
    moments, kurtosis = _batch_moments(theta)
    halves = moments[:, :, 1].reshape(-1, theta.shape[-1])
    independent = (kurtosis - 1) / 4
    variance = halves.var(0, ddof=1) / len(halves)
    # The few visits to such a mode make the batches' spread too low just when the width is.
    between_populations = np.ptp(moments[:, :, 1].mean(1), axis=0) ** 2 / 4
    cautious = np.max([variance, between_populations, independent * theta.shape[-1] / theta.size], axis=0)
    usual = variance / np.maximum(_WIDTH_VARIANCE, independent)
    return ess * np.where(has_distant_mode(theta), cautious / _WIDTH_VARIANCE, usual)


def excursion_shortfall(theta: np.ndarray, ess: float) -> tuple[float, int]:
    """`width_shortfall` for chains that walk to a small mode and back, with the column whose width that moves most.

    They also linger in a long tail, which then looks like a mode. So only columns with short tails count.
    """
    theta = theta[:, : theta.shape[1] // 2 * 2]
    worst = (0.0, 0)
    for column in np.flatnonzero(kurtosis_of(theta) > _SUSPECT_KURTOSIS):
        own = theta[..., [column]]
        if _has_short_tails(own) and has_distant_mode(own)[0]:
            worst = max(worst, (float(width_shortfall(own, ess)[0]), int(column)))
    return worst


def has_stray_draw(z: np.ndarray) -> bool:
    """Whether a draw lies far beyond short tails. It may be the only visit so far to a mode that sets a width."""
    rows = z.reshape(-1, z.shape[-1])
    is_far = (np.abs(rows - rows.mean(0)) > _STRAY * rows.std(0)).any(0)
    return any(_has_short_tails(column) for column in rows.T[is_far])


def _has_short_tails(draws: np.ndarray) -> bool:
    lowest, low, median, high, highest = np.quantile(draws, [0.02, 0.25, 0.5, 0.75, 0.98])
    return bool(max(median - lowest, highest - median) < _LONG_TAIL * (high - low))


class DistantModes(NamedTuple):
    """The far reaches of the columns that have one."""

    centre: np.ndarray
    distance: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "DistantModes":
        return cls(np.median(rows, 0), np.where(has_distant_mode(rows), _DISTANT * rows.std(0), np.inf))

    def hold(self, points: np.ndarray) -> np.ndarray:
        return (np.abs(points - self.centre) > self.distance).any(1)


def has_distant_mode(theta: np.ndarray) -> np.ndarray:
    """For each column, whether its far draws lie in a clump, with fewer on the way there. A tail only thins out."""
    rows = theta.reshape(-1, theta.shape[-1]).astype(float)
    standardised = (rows - np.median(rows, 0)) / np.maximum(rows.std(0), 1e-300)
    found = np.zeros(rows.shape[1], dtype=bool)
    for u in (standardised, -standardised):
        for column in np.flatnonzero((u > _DISTANT).any(0)):
            far = np.unique(u[u[:, column] > _DISTANT / 2, column])  # a chain that stuck is one visit
            kurtosis = np.cumsum(far**4)
            distance = far[np.searchsorted(kurtosis, kurtosis[-1] / 2)]  # in a tail, that of one of the last few
            (on_the_way, _, there), _ = np.histogram(far / distance, [0.5, 0.75, 0.8, 1.2])
            found[column] |= distance > _DISTANT and there >= _FEWEST_VISITS and on_the_way < there
    return found


def discrepancy(theta: np.ndarray, log_z: np.ndarray, errors: np.ndarray) -> tuple[float, int]:
    """The largest difference that chance does not explain, as a share of a gross one; and the column most affected.

    `theta` is (chain, draw, column), with the first population's chains first.
    """
    moments, _ = _batch_moments(theta)
    gaps = np.abs(moments[0].mean(0) - moments[1].mean(0))
    noise = np.sqrt(moments.var(1, ddof=1).sum(0) / moments.shape[1])
    real = gaps * (gaps > _SIGNIFICANT * noise) / _GROSS_MOMENT
    in_log_z = np.ptp(log_z) / _GROSS_LOG_Z if np.ptp(log_z) > _SIGNIFICANT * np.hypot(*errors) else 0.0
    return float(max(real.max(), in_log_z)), int((gaps + real).max(0).argmax())


def disagreement(name: str, draws: np.ndarray, log_z: np.ndarray) -> str:
    first, second = (f"{own.mean():.4g} +- {own.std():.2g}" for own in draws.reshape(2, -1))
    return (
        f"Independent populations disagree, most about {name}: {first} with log Z {log_z[0]:.2f}, against "
        f"{second} with {log_z[1]:.2f}. One has missed a mode or a tail, and both may have missed others. "
        f"Narrow the prior of {name} to one mode at a time and compare log Z, or allow more evaluations."
    )
