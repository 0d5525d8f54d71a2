import numpy as np
import pytest
import torch

from torchcal.linalg.dense import cholesky
from torchcal.ops import backend
from torchcal.ops.cholesky import cholesky_factors, suits


def matrices(count, size):
    roots = torch.randn(count, size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return roots @ roots.mT + torch.eye(size)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize(("count", "size"), [(1, 1), (3, 5), (11, 37), (17, 48)])
def test_every_vector_width_matches_numpy(vector_bytes, count, size):
    given = matrices(count, size)
    backend._cpu.limit_vector_bytes(vector_bytes)
    try:
        found = cholesky_factors(given + torch.full_like(given, torch.nan).triu(1))
    finally:
        backend._cpu.limit_vector_bytes(64)
    np.testing.assert_allclose(found, np.linalg.cholesky(given), atol=1e-12)


def test_a_factor_depends_on_neither_its_neighbours_nor_the_threads(two_threads):
    given = matrices(21, 40)
    with two_threads():
        found = cholesky_factors(given)
    assert torch.equal(found[3:], cholesky_factors(given[3:]))


def test_a_matrix_that_is_not_positive_definite_spoils_only_its_own_determinant():
    given = matrices(8, 40)
    given[1, -1, -1] = -1
    given[2] = 0
    given[3, 7, 2] = torch.nan
    assert suits(given) == backend.has_wide_vectors()
    expected = torch.logdet(matrices(8, 40)).index_fill(0, torch.tensor([1, 2, 3]), torch.nan)
    torch.testing.assert_close(cholesky(given)[1], expected, equal_nan=True)


def test_derivatives_are_the_twins():
    given = matrices(8, 40)
    expected = torch.linalg.inv(given).diagonal(dim1=1, dim2=2).sum(1)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(given, torch.eye(40).to(given).expand_as(given).clone())
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(cholesky(dual)[1]).tangent, expected)
    (gradient,) = torch.autograd.grad(cholesky(given.requires_grad_())[1].sum(), given)
    torch.testing.assert_close(gradient.diagonal(dim1=1, dim2=2).sum(1), expected)
