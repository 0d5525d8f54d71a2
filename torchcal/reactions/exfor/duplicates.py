"""Finds data that are in the library twice."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from torchcal.reactions.measurement import Measurement
from torchcal.reactions.quantities import LEGENDRE

_FEWEST_POINTS = 5  # fewer may agree to three digits by chance
_SHARE = 0.7  # of the shorter set, since a copy may have lost or mended some points
_REMEMBERED = 4  # owners of one point, which keeps the search linear


def duplicated(measurements: Sequence[Measurement]) -> Iterator[tuple[Measurement, Measurement]]:
    """(earlier, later) with most points in common at whatever energy, or one experiment's dσ/dΩ in two forms."""
    owners: dict[Hashable, list[Measurement]] = defaultdict(list)
    experiments: dict[Hashable, Measurement] = {}
    for m in (m for m in measurements if len(m.y) >= _FEWEST_POINTS):
        system = _system(m)
        points = {
            (system, m.quantity, round(x) if m.Einc else f"{x:.3g}", f"{y:.3g}")
            for x, y in zip(m.reported.x.tolist(), m.reported.y.tolist(), strict=True)
        }
        shared = Counter(owner for point in points for owner in owners[point])
        for point in points:
            owners[point] = [*owners[point], m][:_REMEMBERED]
        alike = [o for o, n in shared.most_common() if n >= max(_FEWEST_POINTS, _SHARE * min(len(o.y), len(m.y)))]
        if m.quantity.startswith("dXS"):
            first = experiments.setdefault(_experiment(m), m)
            if first.quantity != m.quantity:
                alike.append(first)
        if alike:
            yield alike[0], m
    for m in measurements:
        if m.quantity in LEGENDRE and _experiment(m) in experiments:
            yield experiments[_experiment(m)], m


def _system(m: Measurement) -> Hashable:
    return m.projectile, m.target, m.ExIAS is None, m.ejectile, m.Ex


def _experiment(m: Measurement) -> Hashable:
    """One entry's measurement of one reaction at one energy."""
    return _system(m), m.subentry[:5], m.Einc
