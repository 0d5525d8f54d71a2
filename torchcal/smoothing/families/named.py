"""From a GAM's `formula`, `family` and `link` to its `Response`."""

from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import TypeAlias

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from torchcal.errors import InputError
from torchcal.formula.parsing import Formula, parse
from torchcal.likelihoods import Likelihood, PointwiseStudentT, distributions
from torchcal.likelihoods.by_mean import OfMean
from torchcal.likelihoods.named import as_linked
from torchcal.smoothing.families.base import Response
from torchcal.smoothing.families.categories import Multinomial, Ordered
from torchcal.smoothing.families.classical import Classical
from torchcal.smoothing.families.cox import Cox
from torchcal.smoothing.families.parametric import Definition, GammaResponse, Parametric, free_parameters

Formulas: TypeAlias = str | Mapping[str, str | float]
FamilyLike: TypeAlias = str | Likelihood | type[Distribution] | partial[Distribution]


def _relative_variance(y: Tensor, power: float = 2) -> Tensor:
    return y.var() / y.mean() ** power / 2  # the terms will explain some


def _spread(y: Tensor) -> Tensor:
    deviations = (y - y.median()).abs()
    return deviations.median() if deviations.median() > 0 else deviations.mean()


def _inflated(y: Tensor) -> dict[str, Tensor | float]:
    return {"rate": y[y > 0].mean(), "gate": ((y == 0).double().mean() / 2).clamp(min=0.02), "theta": 2}


_DEFINITIONS = [
    Definition(
        "negative_binomial", distributions.NegativeBinomial, lambda y: {"mean": y.mean(), "theta": 2}, "", "mean"
    ),
    Definition("gamma", distributions.Gamma, lambda y: {"mean": y.mean(), "scale": y.log().var() / 2}, "scale", "mean"),
    Definition(
        "tweedie",
        distributions.Tweedie,
        lambda y: {"mean": y.mean(), "scale": _relative_variance(y, 1.5), "power": 1.5},
        "scale",
        "mean",
    ),
    Definition(
        "beta", distributions.Beta, lambda y: {"mean": y.mean(), "phi": (y * (1 - y)).mean() / y.var()}, "", "mean"
    ),
    Definition(
        "student_t", distributions.StudentT, lambda y: {"loc": y.median(), "scale": _spread(y), "nu": 6}, "", "loc"
    ),
    Definition("gaussian_location_scale", dist.Normal, lambda y: {"loc": y.mean(), "scale": y.std()}, "", "loc"),
    Definition("zero_inflated_poisson", distributions.ZeroInflatedPoisson, _inflated),
    Definition("zero_inflated_negative_binomial", distributions.ZeroInflatedNegativeBinomial, _inflated),
]
_PARAMETRIC = {definition.name: definition for definition in _DEFINITIONS}
_CLASSICAL = ("gaussian", "poisson", "binomial")
_OF_ONE_FORMULA = {"ordered": Ordered, "multinomial": Multinomial, "cox": Cox}
_LIBRARIES = {"pyro.distributions": dist, "torch.distributions": torch.distributions}
_WITH_VECTORS = {"Categorical": "multinomial", "OrderedLogistic": "ordered"}
_MAIN = ("mean", "loc", "logits", "rate")  # the parameter that a lone formula is for, if a family has one of these
_IN_MGCV = {
    "nb": "negative_binomial",
    "quasipoisson": "negative_binomial",
    "tw": "tweedie",
    "betar": "beta",
    "scat": "student_t",
    "ocat": "ordered",
    "multinom": "multinomial",
    "zip": "zero_inflated_poisson",
    "gaulss": "gaussian_location_scale",
    "cox.ph": "cox",
}
_YOUR_OWN = "(your own)"  # ends the stored name of a class from no known library
_PAIRS = {"cbind": "binomial", "Surv": "cox"}


def response_of(formula: Formulas, family: FamilyLike, link: str | None) -> Response:
    fixed: dict[str, float | str] = {}
    if isinstance(family, partial) and not family.args:
        fixed = {name: float(value) for name, value in family.keywords.items() if name != "validate_args"}
        family = family.func  # type: ignore[assignment]
    if isinstance(family, PointwiseStudentT):
        fixed = {name: float(value) for name, value in family.tables.items()}
        family = "student_t"
    if isinstance(family, OfMean):
        fixed = family.fixed()
        family = family.NAME
    if isinstance(family, str):
        family = _from_library(family) or family
    if isinstance(family, type) and family in (dist.Categorical, torch.distributions.Categorical, dist.OrderedLogistic):
        family = _WITH_VECTORS[family.__name__]
    if isinstance(family, str) and family == "gaussian" and isinstance(formula, Mapping):
        family = "gaussian_location_scale"

    response: Response
    if isinstance(family, type) and issubclass(family, Distribution):
        response = _parametric(Definition(_name_of(family), family), formula, fixed)
    elif isinstance(family, str) and family in _PARAMETRIC:
        response = _parametric(_PARAMETRIC[family], formula, fixed)
    elif isinstance(family, str) and family in _OF_ONE_FORMULA:
        response = _OF_ONE_FORMULA[family](_one_formula(formula, family))
    elif isinstance(family, Likelihood) or (isinstance(family, str) and family in _CLASSICAL):
        likelihood = as_linked(family)
        response = Classical(likelihood, link, _one_formula(formula, likelihood.NAME))
    elif isinstance(family, str):
        raise _unknown(family)
    else:
        raise InputError(
            f"family is a name, a distribution's class such as dist.Normal, or a likelihood such as tc.Poisson(), not "
            f"a {type(family).__name__}. The data go to .fit(frame)."
        )
    if link not in (None, response.link):
        raise InputError(f"The link of the {response.name} family is {response.link!r}, not {link!r}.")
    if (pair := response.formula.pair) and response.name != _PAIRS[pair]:
        raise InputError(f"A response of {pair}() is for family={_PAIRS[pair]!r}.")
    return response


def _unknown(family: str) -> InputError:
    if family.endswith(_YOUR_OWN):
        return InputError("The model was saved with a class of your own. Pass it: GAM.load(path, family=...).")
    names = [*_CLASSICAL, *_PARAMETRIC, *_OF_ONE_FORMULA]
    plain = family.lower().removesuffix("()")
    if (meant := _IN_MGCV.get(plain, plain)) in names:
        return InputError(f"There is no family {family!r}. Use family={meant!r}.")
    return InputError(f"family is one of {names} or a distribution's class, not {family!r}.")


def _name_of(family: type[Distribution]) -> str:
    """That of its library, if it can be found there again."""
    homes = [path for path, library in _LIBRARIES.items() if vars(library).get(family.__name__) is family]
    return f"{homes[0]}.{family.__name__}" if homes else f"{family.__qualname__} {_YOUR_OWN}"


def _from_library(name: str) -> type[Distribution] | None:
    path, _, leaf = name.rpartition(".")
    found = vars(_LIBRARIES[path]).get(leaf) if path in _LIBRARIES else None
    return found if isinstance(found, type) and issubclass(found, Distribution) else None


def _one_formula(formula: Formulas, family: str) -> Formula:
    if isinstance(formula, Mapping):
        raise InputError(f"The {family} family takes one formula, as text.")
    return parse(formula, pairs=True)


def _parametric(definition: Definition, formula: Formulas, fixed: dict[str, float | str]) -> Parametric:
    make = GammaResponse if definition.name == "gamma" else Parametric
    if not isinstance(formula, Mapping):
        free = free_parameters(definition, list(fixed), fixed)
        return make(definition, {next(n for n in (*_MAIN, *free) if n in free): parse(formula, pairs=True)}, fixed)
    with_response = {}
    others = {}
    for name, given in formula.items():
        if isinstance(given, Real):
            fixed = fixed | {name: float(given)}
        elif not isinstance(given, str):
            raise InputError(f"{name!r} takes a formula, a number or a column's name, not a {type(given).__name__}.")
        elif "~" not in given:
            fixed = fixed | {name: given}
        elif given.lstrip().startswith("~"):
            others[name] = parse(f"y {given}")
        else:
            with_response[name] = parse(given, pairs=True)
    if len({parsed.response for parsed in with_response.values()}) != 1:
        raise InputError("One of the formulas names the response, as in {'loc': 'y ~ s(x)', 'scale': '~ s(z)'}.")
    return make(definition, with_response | others, fixed)
