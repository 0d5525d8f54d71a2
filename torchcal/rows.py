"""The two lowest rungs on which a function of one point runs on many: a loop, and vmap."""

import textwrap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

import torch
from torch import Tensor
from torch.func import vmap

from torchcal.errors import InputError, brief
from torchcal.modes import quiet_vmap

_STEP = 1e-5  # of a finite difference, in widths
_MOST_DIRECTIONS = 24
_SLOPE_TOLERANCE = 0.01


def mapped(fn: Callable[..., Tensor], arguments: Sequence[Tensor], randomness: str = "error") -> Tensor:
    """`fn` at all rows of the arguments together."""
    with quiet_vmap():
        return vmap(fn, randomness=randomness)(*arguments)


def over_rows(fn: Callable[..., Tensor], arguments: Sequence[Tensor], shape: Sequence[int], looped: bool) -> Tensor:
    """`fn`, whose result has this `shape`, at each row of the arguments.

    A factorisation that fails makes its own row NaN, and leaves the others alone.
    """
    count = len(arguments[0])
    if looped and count > 1:
        rows = zip(*(argument.split(1) for argument in arguments), strict=True)
        return torch.cat([over_rows(fn, row, shape, looped) for row in rows])
    try:
        if looped and count:
            with allowing_writes():
                return fn(*(argument[0] for argument in arguments))[None]
        return mapped(fn, arguments) if count else arguments[0].new_zeros(0, *shape)
    except torch.linalg.LinAlgError:
        if count == 1:
            return (0 * arguments[0].sum() + torch.nan).expand(1, *shape)
    halves = zip(*(argument.tensor_split(2) for argument in arguments), strict=True)
    return torch.cat([over_rows(fn, half, shape, looped) for half in halves])


def mapped_or_looped(fn: Callable[..., Tensor], arguments: Sequence[Tensor]) -> Tensor:
    """For a single call, of a function that nobody has probed."""
    try:
        return mapped(fn, arguments)
    except RuntimeError as error:
        if "control flow" not in str(error):  # a loop would let other faults pass, with part of the gradient missing
            raise
    with allowing_writes():
        return torch.stack([fn(*row) for row in zip(*arguments, strict=True)])


def allowing_writes() -> AbstractContextManager[object]:
    """Autograd keeps copies of what it needs, so that `state[i] = a * state[i - 1]` can be differentiated."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor)


def overwrites_its_past(fn: Callable[[Tensor], Tensor], rows: Tensor) -> bool:
    """Whether its backward pass needs `allowing_writes`."""
    try:
        with torch.enable_grad():
            torch.autograd.grad(fn(leaves := rows.clone().requires_grad_()).sum(), leaves)
    except Exception as error:  # any other is raised again when a gradient is wanted
        return "inplace operation" in str(error)
    return False


def randomly(fn: Callable[..., Tensor], arguments: Sequence[Tensor], chunk_rows: int, looped: bool) -> Tensor:
    """`fn`, which draws random numbers, at each row. vmap cannot follow the way in which some families draw."""
    if not looped:
        with suppress(Exception):  # the loop raises it again if it is the model's own
            chunks = zip(*(argument.split(chunk_rows) for argument in arguments), strict=True)
            return torch.cat([mapped(fn, chunk, randomness="different") for chunk in chunks])
    return torch.stack([fn(*row) for row in zip(*arguments, strict=True)])


def loop_advice(label: str, error: BaseException) -> str:
    """`error` is what vmap raised."""
    return (
        f"{label[0].upper()}{label[1:]} runs one row at a time, which is 10 to 50 times slower than a batch "
        f"({textwrap.shorten(brief(error), 120, placeholder=' ...')}). To batch it, write torch.where for an `if` on "
        "a value, a fixed number of steps for a `while`, and torch.stack for writes into an array."
    )


def require_whole_gradient(
    density: Callable[[Tensor], Tensor], points: Tensor, widths: Tensor, names: Sequence[str], label: str
) -> None:
    """Refuses a `density` of rows whose gradient is not its slope at most of these `points`.

    vmap stops code that takes a value out of torch. A loop lets it pass, with a part of its gradient missing.
    """
    with torch.enable_grad():
        leaves = points.detach().clone().requires_grad_()
        values = density(leaves) + 0 * leaves.sum(1)
        (gradient,) = torch.autograd.grad(values.sum(), leaves)
    count = min(len(names), _MOST_DIRECTIONS)
    group = torch.arange(len(names), device=points.device) * count // len(names)
    steps = _STEP * widths * (group == torch.arange(count, device=points.device)[:, None])
    with torch.no_grad():
        above, below = (density((points[:, None] + s).flatten(0, 1)).view(-1, count) for s in (steps, -steps))
    found = (above - below) / 2
    expected = gradient @ steps.mT
    rounding = 1e4 * torch.finfo(points.dtype).eps * values.detach().abs()[:, None]
    is_wrong = (found - expected).abs() > _SLOPE_TOLERANCE * (found.abs() + expected.abs()) + rounding
    for direction in (2 * is_wrong.sum(0) > (found + expected).isfinite().sum(0)).nonzero()[:, 0]:
        own = [name for name, number in zip(names, group.tolist(), strict=True) if number == direction]
        raise InputError(
            f"The gradient of {label} in {' or '.join(dict.fromkeys(own[:4]))} is not its slope: it takes "
            "that value out of torch. Write torch.exp for math.exp or np.exp, and torch.stack for torch.tensor([...]), "
            "and leave out float(), .item() and .detach(). Wrap NumPy code in tc.BlackBox."
        )
