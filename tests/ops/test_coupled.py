import numpy as np
import pytest
import torch
from scipy.linalg import sinhm, sqrtm

from torchcal.ops import Blocks, backend, coupled_wave, coupled_wave_twin


def inputs(sizes, rows=3, points=9, terms=3):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape, dtype=torch.complex128):
        return torch.randn(*shape, dtype=dtype, generator=generator)

    width = max(sizes)
    used = torch.arange(width) < torch.tensor(sizes)[:, None]
    pairs = used[:, :, None] & used[:, None]
    couplings = noise(len(sizes), terms, width, width, dtype=torch.float64) * pairs[:, None]
    blocks = Blocks(couplings + couplings.mT, 0.1 * noise(len(sizes), width).real, torch.tensor(sizes))
    forms, slopes = 0.1 * noise(2, rows, points, terms)
    variables = (forms, slopes, noise(rows, len(sizes), width, width) * pairs, noise(rows, len(sizes), width) * used)
    return [x.clone().requires_grad_() for x in variables], blocks, noise(rows, len(sizes), width) * used


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize(("sizes", "points"), [([1], 1), ([2, 1, 2], 2), ([1, 2, 3, 4, 4, 5, 6, 7, 7, 7, 3], 12)])
def test_every_vector_width_matches_the_twin(vector_bytes, sizes, points):
    variables, blocks, cotangent = inputs(sizes, points=points)
    results = []
    backend._cpu.limit_vector_bytes(vector_bytes)
    try:
        for solve in (coupled_wave, coupled_wave_twin):
            wave = solve(*variables, blocks)
            results.append([wave, *torch.autograd.grad(wave, variables, cotangent)])
    finally:
        backend._cpu.limit_vector_bytes(64)
    for native, twin in zip(*results, strict=True):
        torch.testing.assert_close(native, twin, rtol=0, atol=1e-9 * float(twin.detach().abs().max()))


def test_a_constant_coupling_gives_a_matrix_sine():
    T = np.array([[-0.09, 0.02, 0.0], [0.02, -0.04, 0.01], [0.0, 0.01, 0.03]])
    factor, points, source = 1 + 0.2j, 20, np.array([1.0, 2j, -1.0])
    root = sqrtm(factor * T)
    expected = sinhm(points * root) @ np.linalg.solve(sinhm((points + 1) * root), source)
    forms = torch.full((points, 1), factor, dtype=torch.complex128)
    blocks = Blocks(torch.tensor(T)[None, None], torch.zeros(1, 3, dtype=torch.float64), torch.tensor([3]))
    wave = coupled_wave(forms, 0 * forms, forms.new_zeros(1, 3, 3), torch.tensor(source)[None], blocks)
    np.testing.assert_allclose(wave[0], expected, rtol=1e-8)


def test_first_and_second_derivatives_and_vmap():
    variables, blocks, _ = inputs([2, 2], rows=2, points=3, terms=2)

    def solve(*variables):
        return coupled_wave(*variables, blocks)

    assert torch.autograd.gradcheck(solve, variables, fast_mode=True)
    assert torch.autograd.gradgradcheck(solve, variables, fast_mode=True)
    torch.testing.assert_close(torch.vmap(solve)(*variables), solve(*variables))
    each = torch.vmap(torch.func.grad(lambda *x: solve(*x).real.sum()))(*variables)
    torch.testing.assert_close(each, torch.autograd.grad(solve(*variables).real.sum(), variables[0])[0])


def test_a_bad_row_spoils_no_other_and_bad_shapes_are_refused():
    (forms, *others), blocks, _ = inputs([3, 2])
    spoilt = forms.detach().clone()
    spoilt[1, 2] = torch.nan
    wave = coupled_wave(spoilt, *others, blocks)
    assert wave[1].isnan().any() and torch.equal(wave[::2], coupled_wave(forms, *others, blocks)[::2])
    for wrong in (forms[..., :2], forms[:2], forms.to(torch.complex64)):
        with pytest.raises(ValueError, match="Expected"):
            coupled_wave(wrong, *others, blocks)
