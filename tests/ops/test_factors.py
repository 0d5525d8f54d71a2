import host_threads
import pytest
import torch
from torch.testing import assert_close

from torchcal.ops import backend, factors

NAMES = ["factor_stack", "factor_quadratic", "factor_log_prob"]


def inputs(name, rows=37, K=3, P=2, dtype=torch.float64):
    generator = torch.Generator().manual_seed(K)
    M = K * (K + 1) // 2
    a, coef, v = (torch.randn(shape, generator=generator, dtype=dtype) for shape in ((rows, P), (M, 1 + P), (rows, K)))
    bounds = torch.tensor([-0.6, 0.8], dtype=dtype).expand(M, 2)  # which many predictors pass
    found = [a.requires_grad_(), (coef / 2).requires_grad_(), bounds.clone().requires_grad_(), v.requires_grad_()]
    return found[:3] if name == "factor_stack" else found


def by_definition(name):
    def evaluate(a, coef, bounds, v=None):
        K = int((2 * len(coef)) ** 0.5)
        eta = a.new_zeros(len(a), K, K)
        eta[:, *torch.tril_indices(K, K)] = (coef[:, 0] + a @ coef[:, 1:].T).clamp(*bounds.T)
        L = torch.linalg.inv(torch.eye(K) - eta.tril(-1)).tril() * (eta.diagonal(0, 1, 2)[:, None] / 2).exp()
        if name == "factor_log_prob":
            return torch.distributions.MultivariateNormal(0 * v, scale_tril=L).log_prob(v)
        return L if v is None else torch.einsum("nj,njk,nk->n", v, L @ L.mT, v)

    return evaluate


def with_gradients(fn, arguments):
    value = fn(*arguments)
    cotangent = torch.arange(value.numel(), dtype=value.dtype).cos().reshape(value.shape)
    return value, torch.autograd.grad(value, [x for x in arguments if x.requires_grad], cotangent)


@pytest.fixture(params=[16, 32, 64])
def vector_bytes(request):
    yield backend._cpu.limit_vector_bytes(request.param)
    backend._cpu.limit_vector_bytes(64)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("rows", "K", "P"), [(1, 1, 1), (37, 2, 0), (9001, 3, 2), (50, 4, 3), (21, 11, 5)])
def test_kernel_and_twin_match_the_definition(name, rows, K, P, vector_bytes):
    arguments = inputs(name, rows, K, P)
    expected = with_gradients(by_definition(name), arguments)
    for fn in (getattr(factors, name), getattr(factors, f"{name}_twin")):
        assert_close(with_gradients(fn, arguments), expected, rtol=1e-11, atol=1e-10)


@pytest.mark.parametrize("name", NAMES)
def test_single_precision(name, vector_bytes):
    arguments = inputs(name, dtype=torch.float32)
    found, expected = (with_gradients(fn, arguments) for fn in (getattr(factors, name), by_definition(name)))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_threads_give_the_same_bits(name, two_threads):
    fn, arguments = getattr(factors, name), inputs(name, rows=9001)
    with two_threads():
        threaded = with_gradients(fn, arguments)
    assert_close(threaded, with_gradients(fn, arguments), rtol=0, atol=0)


def test_the_exponential_over_its_whole_range(vector_bytes):
    a = torch.cat([torch.linspace(-700, 720, 2001), torch.tensor([-1e300, 1e300, torch.nan])]).double()[:, None]
    coef, bounds = torch.tensor([[[0, 1.0]], [[-torch.inf, torch.inf]]]).double()
    found = factors.factor_quadratic(a, coef, bounds, torch.ones_like(a))
    assert_close(found, a[:, 0].exp(), rtol=2e-15, atol=0, equal_nan=True)


def test_cuda_source_on_host_threads(tmp_path, monkeypatch):
    host_threads.use(host_threads.build("factors/cuda.cu", tmp_path), monkeypatch)
    monkeypatch.setattr(factors, "_ROWS_A_WORKER", 3)
    for name in NAMES:
        arguments = inputs(name, rows=203, K=4)
        assert_close(with_gradients(getattr(factors, name), arguments), with_gradients(by_definition(name), arguments))


@pytest.mark.parametrize("name", NAMES)
def test_second_derivatives_and_vmap(name):
    fn, arguments = getattr(factors, name), inputs(name, rows=4)
    assert torch.autograd.gradgradcheck(fn, arguments)
    a, coef, *others = arguments
    coefs = torch.stack([coef, -coef])
    mapped = torch.vmap(lambda c: fn(a, c, *others))(coefs)
    assert_close(mapped, torch.stack([fn(a, c, *others) for c in coefs]))


@pytest.mark.parametrize("name", NAMES)
def test_nested_vmaps_and_their_gradients_are_native(name, monkeypatch):
    def nested(fn):
        def evaluate(a, coef, *others):
            inner = torch.vmap(lambda c, x: fn(x, c, *others), (None, 2))
            return torch.vmap(inner, (0, None))(torch.stack([coef, -coef]), torch.stack([a, 2 * a, -a], 2))

        return evaluate

    arguments = inputs(name)
    expected = with_gradients(nested(getattr(factors, f"{name}_twin")), arguments)
    monkeypatch.setattr(factors, "_TWINS", ())
    assert_close(with_gradients(nested(getattr(factors, name)), arguments), expected)


def test_strided_empty_and_mismatched_inputs():
    a, coef, bounds, z = inputs("factor_log_prob")
    whole = factors.factor_log_prob(a, coef, bounds, z)
    assert_close(factors.factor_log_prob(a[::2], coef.T.contiguous().T, bounds, z[::2]), whole[::2])
    assert factors.factor_stack(a[:0], coef, bounds).shape == (0, 3, 3)
    with pytest.raises(TypeError, match="float32"):
        factors.factor_log_prob(a, coef, bounds, z.float())
    for wrong in ((a, coef, bounds, z[1:]), (a[:, 1:], coef, bounds, z), (a, coef[1:], bounds[1:], z)):
        with pytest.raises(ValueError, match="shapes"):
            factors.factor_log_prob(*wrong)
