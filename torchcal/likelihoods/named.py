"""From a regression's `family=` and `link=` to a likelihood."""

from collections.abc import Callable

from torch import Tensor

from torchcal.errors import InputError
from torchcal.likelihoods.base import Likelihood, Linked
from torchcal.likelihoods.elliptical import Gaussian
from torchcal.likelihoods.families import Family, require_rows
from torchcal.likelihoods.independent import Binomial, Poisson

_NAMED: dict[str, Callable[[], Linked]] = {"gaussian": Gaussian, "binomial": lambda: Binomial(1), "poisson": Poisson}


def as_linked(family: str | Likelihood) -> Linked:
    if isinstance(family, str):
        if family not in _NAMED:
            raise InputError(f"family is one of {list(_NAMED)}, not {family!r}.")
        return _NAMED[family]()
    if not isinstance(family, Likelihood):
        raise InputError(
            f"family is a name or a likelihood such as tc.Poisson(), not a {type(family).__name__}. "
            "The data go to .fit(frame)."
        )
    # A subclass may have changed the density, and not its derivatives.
    if not isinstance(family, Linked) or type(family) not in (Gaussian, Binomial, Poisson):
        raise InputError(f"{family} is no regression's family. Give a family's name, or a distribution's class.")
    return family


def link_of(likelihood: Linked, link: str | None) -> str:
    if link is not None and link not in likelihood.LINKS:
        raise InputError(f"The link of the {likelihood.NAME} family is one of {list(likelihood.LINKS)}, not {link!r}.")
    return link or likelihood.LINKS[0]


def named_family(family: str | Likelihood, link: str | None, y: Tensor, weights: Tensor | None) -> Family:
    """The likelihood of these data, which it checks."""
    if weights is not None:
        require_rows(weights >= 0, weights, "Weights cannot be negative")
        if not weights.any():
            raise InputError("All the weights are zero.")
    likelihood = as_linked(family)
    return likelihood.of_rows(y, weights, link_of(likelihood, link))
