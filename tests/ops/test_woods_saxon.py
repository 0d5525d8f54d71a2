import host_threads
import pytest
import torch

from torchcal.ops import backend, woods_saxon_terms, woods_saxon_terms_twin
from torchcal.reactions import potentials
from torchcal.reactions.kinematics import ALPHA, HBARC


def numbers(rows=3, dtype=torch.float64):
    noise = torch.randn(rows, 7, 3, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return (0.2 * noise + torch.tensor([0.5, 6.3, 1.5], dtype=dtype)).requires_grad_()


def assert_matches_twin(given, points):
    weights = torch.randn(2, len(given), points, dtype=given.dtype.to_complex(), generator=torch.Generator())
    results = []
    for operator in (woods_saxon_terms, woods_saxon_terms_twin):
        both = torch.stack(operator(given, points))
        results.append([both, *torch.autograd.grad(both, given, weights)])
    for native, twin in zip(*results, strict=True):
        tolerance = 100 * torch.finfo(given.dtype).eps * float(twin.detach().abs().max())
        torch.testing.assert_close(native, twin, rtol=0, atol=tolerance)


def test_the_terms_are_those_of_the_usual_potentials():
    r = torch.arange(1, 31, dtype=torch.float64)
    volume, absorption, surface = (50, 6, 0.7), (3, 7, 0.6), (8, 0.5)
    real, imaginary = (6, 5, 0.6), (-1, 5.5, 0.4)
    terms = [volume, absorption, (2, *surface), (9, *surface), real, imaginary, (20 * ALPHA * HBARC, 6.5, 14)]
    central, spin_orbit = woods_saxon_terms(torch.tensor(terms, dtype=torch.float64), 30)
    expected = potentials.central(r, *volume, *absorption, 9, *surface, 2) + potentials.charged_sphere(r, 20, 6.5)
    torch.testing.assert_close(central, expected - 14)
    torch.testing.assert_close(spin_orbit, potentials.spin_orbit(r, *real, *imaginary))


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("points", [1, 37, 2000])  # the last is far past where the exponential overflows
def test_every_vector_width_matches_the_twin(vector_bytes, dtype, points):
    backend._cpu.limit_vector_bytes(vector_bytes)
    try:
        assert_matches_twin(numbers(dtype=dtype), points)
    finally:
        backend._cpu.limit_vector_bytes(64)


def test_cuda_source_on_host_threads(tmp_path, monkeypatch):
    host_threads.use(host_threads.build("woods_saxon/cuda.cu", tmp_path), monkeypatch)
    for dtype in (torch.float32, torch.float64):
        assert_matches_twin(numbers(11, dtype), 13)


def test_second_derivatives_and_vmap():
    assert torch.autograd.gradgradcheck(lambda x: woods_saxon_terms(x, 9), numbers(1))
    native, twin = (
        torch.func.vmap(torch.func.jacrev(lambda x, f=f: torch.view_as_real(sum(f(x, 5)))))(numbers())
        for f in (woods_saxon_terms, woods_saxon_terms_twin)
    )
    torch.testing.assert_close(native, twin)
