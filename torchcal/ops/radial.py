"""The radial Schrödinger equation u″ = t u, with the radius measured in steps.

At radius i, a channel has tᵢ = centralᵢ + ⟨l·σ⟩ spin_orbitᵢ + l(l + 1)/i². The recurrence

    wᵢ₊₁ = Uᵢ wᵢ − wᵢ₋₁,    U = 2 cosh √t + t′²/240

is solved, to sixth order in the step, by w = (1 − t/12 + t²/160 + t″/240) u + t′ u′/120. It is Numerov's
method with the leading error moved into that change of variable, which is needed only where w is matched.
The operator returns ρ = w_N / w_{N−1}. Since ∂ρ/∂Uᵢ = (wᵢ / w_{N−1})², its adjoint solves no second equation.
`radial_wave` returns the wave as well, and its adjoint is one tridiagonal solve.
"""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from torchcal.autograd import Mapped, Saved
from torchcal.internals import is_transforming
from torchcal.ops import backend
from torchcal.ops.jobs import batch_first, job_fields, radial_sizes, run_job
from torchcal.ops.trial import Kernel, Normal, with_gradients

# The w₀/w₁ from which the recurrence at t = 2/i² goes over into the regular solution, i².
# Starting from zero costs an error of order step^(2l+1), which matters only for l = 1.
_P_WAVE_START = -0.1484607
_SCRATCH_BYTES = 2**28


def wave_table(l: Tensor, l_dot_sigma: Tensor) -> Tensor:
    """The `waves` argument of `radial_ratio`, (3, channels), from each channel's `l` and ⟨l·σ⟩, `l_dot_sigma`."""
    return torch.stack([l * (l + 1), l_dot_sigma, (l == 1).to(l.dtype) * _P_WAVE_START])


def radial_ratio(central: Tensor, spin_orbit: Tensor, waves: Tensor) -> Tensor:
    """ρ of shape (..., channels), from complex `central` and `spin_orbit` of shape (..., N).

    `waves` is from `wave_table`.
    """
    return _solve(_Ratio, radial_ratio_twin, central, spin_orbit, waves)


def radial_wave(central: Tensor, spin_orbit: Tensor, waves: Tensor) -> Tensor:
    """(..., N, channels): uᵢ / w_{N−1} for i < N, to fourth order in the step, and ρ as the last entry.

    `central`, `spin_orbit` and `waves` are as for `radial_ratio`.
    """
    return _solve(_Wave, radial_wave_twin, central, spin_orbit, waves)


def _solve(
    native: type[torch.autograd.Function],
    twin: Callable[..., Tensor],
    central: Tensor,
    spin_orbit: Tensor,
    waves: Tensor,
) -> Tensor:
    if central.dtype not in (torch.complex64, torch.complex128):
        raise TypeError(f"central must be complex64 or complex128, not {central.dtype}.")
    if (spin_orbit.dtype, waves.dtype) != (central.dtype, central.dtype.to_real()):
        raise TypeError(f"Precisions differ: {central.dtype}, {spin_orbit.dtype} and {waves.dtype}.")
    if not central.device == spin_orbit.device == waves.device:
        raise ValueError(f"Devices differ: {central.device}, {spin_orbit.device} and {waves.device}.")
    if central.shape != spin_orbit.shape or central.ndim == 0 or central.shape[-1] < 2:
        raise ValueError(f"Expected two shapes (..., N >= 2), got {central.shape} and {spin_orbit.shape}.")
    if waves.ndim != 2 or waves.shape[0] != 3 or waves.shape[1] == 0 or waves.requires_grad:
        raise ValueError("waves must be a constant of shape (3, channels), as wave_table() gives.")
    if not KERNEL.serves(central.device):
        return twin(central, spin_orbit, waves)
    is_plain = torch.is_inference_mode_enabled() and not is_transforming()
    return (native.forward if is_plain else native.apply)(central, spin_orbit, waves)


def radial_ratio_twin(central: Tensor, spin_orbit: Tensor, waves: Tensor) -> Tensor:
    """`radial_ratio` in plain torch, of the same `central`, `spin_orbit` and `waves`."""
    return _ratios(_coefficients(central, spin_orbit, waves)[1], waves[2])[-1]


def radial_wave_twin(central: Tensor, spin_orbit: Tensor, waves: Tensor) -> Tensor:
    """`radial_wave` in plain torch, of the same `central`, `spin_orbit` and `waves`."""
    t, weights = _coefficients(central, spin_orbit, waves)
    *inner, ratio = _ratios(weights, waves[2])
    w = [torch.ones_like(ratio)]
    for step in reversed(inner):
        w.append(w[-1] / step)
    return torch.cat([torch.stack(w[::-1], -2) / (1 + t * (t / 160 - 1 / 12)), ratio[..., None, :]], -2)


def _coefficients(central: Tensor, spin_orbit: Tensor, waves: Tensor) -> tuple[Tensor, Tensor]:
    """t and U, each (..., N − 1, channels)."""
    barrier, coupling, _ = waves
    potential = central[..., None] + spin_orbit[..., None] * coupling
    i = torch.arange(1, central.shape[-1], dtype=waves.dtype, device=waves.device)[:, None]
    t = potential[..., :-1, :] + barrier / i**2
    below = torch.cat([potential[..., :1, :], potential[..., :-2, :]], -2)
    slope = (potential[..., 1:, :] - below) / 2 - 2 * barrier / i**3
    return t, 2 + t * (1 + t * (1 / 12 + t * (1 / 360 + t * (1 / 20160 + t / 1814400)))) + slope * slope / 240


def _ratios(weights: Tensor, start: Tensor) -> list[Tensor]:
    """Each wᵢ₊₁ / wᵢ."""
    first, *others = weights.unbind(-2)
    ratios = [first - start]
    for weight in others:
        ratios.append(weight - 1 / ratios[-1])
    return ratios


class _Job(ctypes.Structure):
    """Mirrors Job in cuda_ext/radial/numerov.h."""

    _fields_ = job_fields(
        ("central", "spin_orbit", "waves", "ratio", "central_grad", "spin_orbit_grad", "scratch"),
        ("rows", "points", "channels", "blocks", "is_double", "whole"),
    )


def _run(name: str, blocks: int = 0, **tensors: Tensor) -> None:
    central = tensors["central"]
    whole = tensors["ratio"].ndim > central.ndim
    channels = tensors["waves"].shape[1]
    run_job(name, _Job, tensors, **radial_sizes(central), channels=channels, blocks=blocks, whole=whole)


def _scratch(central: Tensor, channels: int) -> Tensor:
    """Room for each block of the CUDA adjoint to keep one row's ratios. The CPU kernel keeps its own."""
    points = central.shape[-1]
    affordable = max(1, _SCRATCH_BYTES // (points * channels * central.element_size()))
    blocks = min(central.numel() // points, affordable) if central.is_cuda else 0
    return central.new_empty(blocks, points, channels)


def _empty_result(central: Tensor, spin_orbit: Tensor, waves: Tensor, whole: bool) -> Tensor:
    return central.new_empty(*(central.shape if whole else central.shape[:-1]), waves.shape[1])


def _empty_gradients(central: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return central.new_empty(central.shape), central.new_empty(central.shape)


@backend.recordable(outline=_empty_result)
def radial_forward(central: Tensor, spin_orbit: Tensor, waves: Tensor, whole: bool) -> Tensor:
    result = _empty_result(central, spin_orbit, waves, whole)
    _run("radial_forward", central=central, spin_orbit=spin_orbit, waves=waves, ratio=result)
    return result


@backend.recordable(outline=_empty_gradients)
def radial_adjoint(central: Tensor, spin_orbit: Tensor, cotangent: Tensor, waves: Tensor) -> tuple[Tensor, Tensor]:
    central_grad, spin_orbit_grad = _empty_gradients(central)
    scratch = _scratch(central, waves.shape[1] * (2 if cotangent.ndim > central.ndim else 1))
    _run(
        "radial_adjoint",
        blocks=len(scratch),
        central=central,
        spin_orbit=spin_orbit,
        waves=waves,
        ratio=cotangent,
        central_grad=central_grad,
        spin_orbit_grad=spin_orbit_grad,
        scratch=scratch,
    )
    return central_grad, spin_orbit_grad


@backend.quick_apply
class _Ratio(torch.autograd.Function):
    @staticmethod
    def forward(central: Tensor, spin_orbit: Tensor, waves: Tensor) -> Tensor:
        return radial_forward(central, spin_orbit, waves, False)

    @staticmethod
    def setup_context(ctx: Saved, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Saved, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        central, spin_orbit, waves = ctx.saved_tensors
        return *_Adjoint.apply(central, spin_orbit, cotangent, waves), None

    @staticmethod
    def vmap(info: Mapped, in_dims: tuple[int | None, ...], *inputs: Tensor) -> tuple[Tensor, int]:
        return _Ratio.apply(*batch_first(info.batch_size, in_dims, inputs, constants=1)), 0


@backend.quick_apply
class _Wave(_Ratio):
    @staticmethod
    def forward(central: Tensor, spin_orbit: Tensor, waves: Tensor) -> Tensor:
        return radial_forward(central, spin_orbit, waves, True)

    @staticmethod
    def vmap(info: Mapped, in_dims: tuple[int | None, ...], *inputs: Tensor) -> tuple[Tensor, int]:
        return _Wave.apply(*batch_first(info.batch_size, in_dims, inputs, constants=1)), 0


@backend.quick_apply
class _Adjoint(torch.autograd.Function):
    """The first derivative of either operator, natively. Its own derivatives come from the twin."""

    @staticmethod
    def forward(central: Tensor, spin_orbit: Tensor, cotangent: Tensor, waves: Tensor) -> tuple[Tensor, Tensor]:
        return radial_adjoint(central, spin_orbit, cotangent, waves)

    @staticmethod
    def setup_context(ctx: Saved, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Saved, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, waves = ctx.saved_tensors

        def adjoint(central: Tensor, spin_orbit: Tensor, cotangent: Tensor) -> tuple[Tensor, Tensor]:
            twin = radial_wave_twin if cotangent.ndim > central.ndim else radial_ratio_twin
            return torch.func.vjp(lambda c, s: twin(c, s, waves), central, spin_orbit)[1](cotangent)

        return *torch.func.vjp(adjoint, *inputs)[1](cotangents), None

    @staticmethod
    def vmap(
        info: Mapped, in_dims: tuple[int | None, ...], *inputs: Tensor
    ) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
        return _Adjoint.apply(*batch_first(info.batch_size, in_dims, inputs, constants=1)), (0, 0)


def _exercise(normal: Normal) -> list[Tensor]:
    rows = 3
    points = 20
    channels = 67  # more than a block has threads
    central = (0.02 * torch.complex(*normal(2, rows, points)) - 0.2 - 0.05j).requires_grad_()
    spin_orbit = (0.001 * torch.complex(*normal(2, rows, points))).requires_grad_()
    l = (normal(channels) * 3).abs().round()
    waves = wave_table(l, l * normal(channels).sign())
    return [
        result
        for operator in (radial_ratio, radial_wave)
        for result in with_gradients(operator(central, spin_orbit, waves), [central, spin_orbit], normal)
    ]


KERNEL = Kernel("radial", _exercise)
