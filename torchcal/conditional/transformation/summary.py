"""Says what a transformation model's fit found."""

from torchcal.conditional.transformation.response import Response
from torchcal.conditional.transformation.settings import AUTO, Settings


def findings(settings: Settings, response: Response, acts_on: str, horizon: float | None) -> list[str]:
    found = [f"acts on the {acts_on} ({'chosen' if settings.acts_on == AUTO else 'given'})"]
    if response.support != (None, None):
        lower, upper = ("None" if end is None else f"{end:g}" for end in response.support)
        censored = "".join(
            f", censored at {end}" for end, on in zip((lower, upper), response.censors, strict=True) if on
        )
        found.append(f"support ({lower}, {upper}) ({'inferred' if settings.support is None else 'given'}{censored})")
    if response.lattice is not None:
        found.append(f"resolution {response.lattice.step:g} ({'inferred' if settings.resolution is None else 'given'})")
    found += [f"the values seem to end at {cell.value:g}" for cell in response.wide_cells]
    if horizon is not None:
        found.append(f"follow-up ends at {horizon:g}")
    return found
