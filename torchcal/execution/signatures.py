"""What a user's function takes."""

import inspect
from collections.abc import Sequence

from torch import nn

from torchcal.errors import InputError
from torchcal.parameters import Parameter
from torchcal.parameters.screening import is_misordered


def _signature(fn: object, follow_wrapped: bool = True) -> inspect.Signature | None:
    if not callable(fn):
        return None
    try:
        return inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):  # a built-in function with no signature
        return None


def argument_names(fn: object) -> list[str]:
    """Empty if they cannot be seen."""
    return [] if (signature := _signature(fn)) is None else list(signature.parameters)


def takes(fn: object, argument: str) -> bool:
    return argument in argument_names(fn)


def require_arguments(fn: object, leading: Sequence[str], params: Sequence[Parameter], owner: str) -> None:
    """Refuses a function that cannot take `leading` and then the parameters, or that names them in another order."""
    # A decorator may supply arguments of its own, so only the outermost signature says how many are needed.
    if (named := _signature(fn)) is None or (outer := _signature(fn, follow_wrapped=False)) is None:
        return
    names = [p.name for p in params]
    call = f"{owner} takes ({', '.join(named.parameters)}), but is called with ({', '.join([*leading, *names])})"
    try:
        outer.bind(*leading, *names, **({"meta": None} if "meta" in outer.parameters and "meta" not in names else {}))
    except TypeError:
        raise InputError(f"{call}. Give it one argument for each of these.") from None
    arguments = list(named.parameters)[len(leading) :][: len(names)]
    if is_misordered(arguments, names):
        raise InputError(f"{call}. Values are passed by position: reorder one list, or rename the arguments.")
