"""The usual optical potential, as the radial operator takes it: at the radii r = 1 to N, in units of the step.

Each of its seven terms has three numbers. With f = 1/(1 + exp((r − R)/a)), they are

    0 and 1    V, R, a    −V f                      the real and imaginary parts of the central potential
    2 and 3    V, R, a    −4V f (1 − f)             likewise
    4 and 5    V, R, a    −2V f (1 − f)/(r a)       those of the spin-orbit potential
    6          q, R, E    q/r − E, or within R that of a uniform sphere, in the real part of the central potential
"""

import ctypes

import torch
from torch import Tensor

from torchcal.autograd import Mapped, Saved
from torchcal.ops import backend
from torchcal.ops.jobs import batch_first, job_fields, radial_sizes, run_job
from torchcal.ops.trial import Kernel, Normal, with_gradients

TERMS = 7


def woods_saxon_terms(numbers: Tensor, points: int) -> tuple[Tensor, Tensor]:
    """The `central` and `spin_orbit` of `radial_ratio`, each (..., `points`), from `numbers` of shape (..., 7, 3)."""
    if numbers.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"numbers must be float32 or float64, not {numbers.dtype}.")
    if numbers.shape[-2:] != (TERMS, 3) or not 0 < points < 2**30:
        raise ValueError(f"Expected the shape (..., {TERMS}, 3) and some points, got {numbers.shape} and {points}.")
    return (_Potentials.apply if KERNEL.serves(numbers.device) else woods_saxon_terms_twin)(numbers, points)


def woods_saxon_terms_twin(numbers: Tensor, points: int) -> tuple[Tensor, Tensor]:
    """`woods_saxon_terms` in plain torch, of the same `numbers` and `points`."""
    r = torch.arange(1, points + 1, dtype=numbers.dtype, device=numbers.device)
    V, R, a = numbers[..., :-1, :, None].unbind(-2)
    f = torch.sigmoid((R - r) / a)
    peak = V * f * (1 - f)
    central = -V[..., :2, :] * f[..., :2, :] - 4 * peak[..., 2:4, :]
    spin_orbit = -2 * peak[..., 4:, :] / (r * a[..., 4:, :])
    charge, Rc, energy = numbers[..., -1, :, None].unbind(-2)
    coulomb = charge * torch.where(r < Rc, (3 - (r / Rc) ** 2) / (2 * Rc), 1 / r)
    return torch.complex(*central.unbind(-2)) + (coulomb - energy), torch.complex(*spin_orbit.unbind(-2))


class _Job(ctypes.Structure):
    """Mirrors Job in cuda_ext/woods_saxon/terms.h."""

    _fields_ = job_fields(("numbers", "central", "spin_orbit", "numbers_grad"), ("rows", "points", "is_double"))


def _run(name: str, **tensors: Tensor) -> None:
    run_job(name, _Job, tensors, **radial_sizes(tensors["central"]))


def _empty_potentials(numbers: Tensor, points: int) -> tuple[Tensor, Tensor]:
    central = numbers.new_empty(*numbers.shape[:-2], points, dtype=numbers.dtype.to_complex())
    return central, torch.empty_like(central)


@backend.recordable(outline=_empty_potentials)
def woods_saxon_forward(numbers: Tensor, points: int) -> tuple[Tensor, Tensor]:
    central, spin_orbit = _empty_potentials(numbers, points)
    _run("woods_saxon_forward", numbers=numbers, central=central, spin_orbit=spin_orbit)
    return central, spin_orbit


@backend.recordable(outline=lambda numbers, *_: numbers.new_empty(numbers.shape))
def woods_saxon_adjoint(numbers: Tensor, central: Tensor, spin_orbit: Tensor) -> Tensor:
    gradient = numbers.new_empty(numbers.shape)
    _run("woods_saxon_adjoint", numbers=numbers, central=central, spin_orbit=spin_orbit, numbers_grad=gradient)
    return gradient


@backend.quick_apply
class _Potentials(torch.autograd.Function):
    @staticmethod
    def forward(numbers: Tensor, points: int) -> tuple[Tensor, Tensor]:
        return woods_saxon_forward(numbers, points)

    @staticmethod
    def setup_context(ctx: Saved, inputs: tuple[Tensor, int], output: object) -> None:
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx: Saved, *cotangents: Tensor) -> tuple[Tensor, None]:
        return _Adjoint.apply(*ctx.saved_tensors, *cotangents), None

    @staticmethod
    def vmap(
        info: Mapped, in_dims: tuple[int, None], numbers: Tensor, points: int
    ) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
        return _Potentials.apply(numbers.movedim(in_dims[0], 0), points), (0, 0)


@backend.quick_apply
class _Adjoint(torch.autograd.Function):
    """The first derivative, natively. Its own derivatives come from the twin."""

    @staticmethod
    def forward(numbers: Tensor, central: Tensor, spin_orbit: Tensor) -> Tensor:
        return woods_saxon_adjoint(numbers, central, spin_orbit)

    @staticmethod
    def setup_context(ctx: Saved, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Saved, cotangent: Tensor) -> tuple[Tensor, ...]:
        def adjoint(numbers: Tensor, central: Tensor, spin_orbit: Tensor) -> Tensor:
            pull_back = torch.func.vjp(lambda x: woods_saxon_terms_twin(x, central.shape[-1]), numbers)[1]
            return pull_back((central, spin_orbit))[0]

        return torch.func.vjp(adjoint, *ctx.saved_tensors)[1](cotangent)

    @staticmethod
    def vmap(info: Mapped, in_dims: tuple[int | None, ...], *inputs: Tensor) -> tuple[Tensor, int]:
        return _Adjoint.apply(*batch_first(info.batch_size, in_dims, inputs)), 0


def _exercise(normal: Normal) -> list[Tensor]:
    rows = 11  # for more terms, and more radii, than a block has threads
    points = 37
    numbers = 0.1 * normal(rows, TERMS, 3)
    numbers = (numbers + numbers.new_tensor([0.2, 15.0, 2.0])).requires_grad_()
    return with_gradients(torch.stack(woods_saxon_terms(numbers, points)), [numbers], normal)


KERNEL = Kernel("woods_saxon", _exercise)
