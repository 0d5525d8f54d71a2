"""What structure in the covariance costs: value and gradient on one thread, as ratios within this run."""

import timing  # isort: skip

import math
import multiprocessing
import re
from pathlib import Path

import numpy as np
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from scipy import stats

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf

BATCH = 64


def parameter(name, mean=0.0):
    return tc.Parameter(name, stats.norm(mean, 0.1))


def curve(x, size, rate):
    return size * torch.exp(-rate * x)


def comparisons(count, points, scaled=False):
    model, rng = tc.Model(curve, [parameter("size", 2), parameter("rate", 1)]), np.random.default_rng(0)
    made = []
    for i in range(count):
        x = np.sort(rng.uniform(0, 2, points))
        data = tc.Dataset(x, 2 * np.exp(-x) + 0.05 * rng.normal(size=points), 0.05, meta={"Elab": 10.0 + i})
        made.append(tc.Comparison(data, model | tf.scale(parameter(f"scale{i}")) if scaled else model))
    return made


def value_and_gradient(density, theta):
    leaves = theta.clone().requires_grad_()
    value = density(leaves)
    return value.detach(), torch.autograd.grad(value.sum(), leaves)[0]


def cost(comps, terms, batch=BATCH, calls=5):
    problem = tc.Problem([tc.Constraint(comps, terms)])
    theta = torch.tensor(problem.sample_prior(batch, seed=0))
    return timing.seconds(lambda: value_and_gradient(problem.log_posterior, theta), calls)


def report(name, ours, other):
    print(f"{name:<66}{ours * 1e3:9.2f} ms /{other * 1e3:9.2f} ms = {ours / other:.2f}", flush=True)


def modes():
    eta, comps = parameter("log_eta", -3), comparisons(30, 50)
    local = cost(comps, [T.normalization(eta, on=c) for c in comps])
    report("one mode across 30 comparisons / one in each", cost(comps, [T.normalization(eta)]), local)


def many_comparisons():
    noise = [T.noise_fraction(parameter("log_noise", -3))]
    whole = cost(comparisons(1, 6000), noise)
    report("300 comparisons of 20 points / one of 6000", cost(comparisons(300, 20), noise), whole)
    report("  with a scale for each", cost(comparisons(300, 20, scaled=True), noise), whole)
    whole = cost(comparisons(1, 6000), [])
    report("the same with reported errors alone", cost(comparisons(300, 20), []), whole)
    report("  with a scale for each", cost(comparisons(300, 20, scaled=True), []), whole)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def low_rank(points):
    def terms():
        shapes = [T.systematic(parameter(f"s{k}", -3), lambda c, k=k: torch.cos(k * c.x)) for k in (1, 2)]
        return [T.noise(parameter("log_noise", -3)), T.normalization(parameter("log_eta", -3)), *shapes]

    cost(comparisons(1, 100), terms(), batch=4, calls=1)
    before = resident_bytes("VmRSS")
    return cost(comparisons(1, points), terms(), batch=4, calls=1), resident_bytes("VmHWM") - before


def scaling():
    for points in (10**4, 10**5, 10**6):
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # a process of its own, for its peak memory
            seconds, memory = pool.apply(low_rank, [points])
        each = f"{seconds / points * 1e9:5.0f} ns and {memory / points:5.0f} bytes a point"
        print(f"diagonal + rank 3, batch of 4, {points:>7} points: {each}")


def processes(name, count, points, batch):
    comps, length, log_A, power = (
        comparisons(count, points),
        parameter("length", -1),
        parameter("log_A", -2),
        parameter("power"),
    )

    def amplitude(c, log_A, power):
        return log_A.exp() * (c.meta("Elab") / 50) ** power

    terms = [
        T.kernel(MaternKernel(2.5), on=c, params=[length], amplitude=amplitude, amplitude_params=[log_A, power])
        for c in comps
    ]
    problem = tc.Problem([tc.Constraint(comps, terms)])
    x, y = (torch.tensor(np.array([getattr(c.data, axis) for c in comps])) for axis in "xy")
    distance, energy = (
        5**0.5 * (x[:, :, None] - x[:, None]).abs(),
        (10.0 + torch.arange(count, dtype=torch.float64))[:, None, None] / 50,
    )
    reported = 0.05**2 * torch.eye(points, dtype=torch.float64)

    def direct(theta):
        size, rate, length, log_A, power = theta.T[..., None, None, None]
        r = distance / length.exp()
        factor = torch.linalg.cholesky(
            (log_A.exp() * energy**power) ** 2 * (1 + r * (1 + r / 3)) * torch.exp(-r) + reported
        )
        white = torch.linalg.solve_triangular(factor, y[..., None] - curve(x[..., None], size, rate), upper=False)
        log_det = factor.diagonal(dim1=-2, dim2=-1).log().sum((1, 2))
        return -white.square().sum((1, 2, 3)) / 2 - log_det - count * points * math.log(2 * math.pi) / 2

    theta = torch.tensor(problem.sample_prior(batch, seed=0))
    torch.testing.assert_close(value_and_gradient(problem.log_likelihood, theta), value_and_gradient(direct, theta))
    report(
        name,
        *(
            timing.seconds(lambda f=f: value_and_gradient(f, theta), repeats=5)
            for f in (problem.log_likelihood, direct)
        ),
    )


def kronecker():
    x = np.stack(np.meshgrid(np.linspace(0, 2, 40), np.linspace(0, 1, 50), indexing="ij"), -1).reshape(-1, 2)
    data = tc.Dataset(x, np.sin(3 * x).prod(1) + 0.05 * np.random.default_rng(0).normal(size=len(x)))
    comparison, log_noise = (
        tc.Comparison(data, tc.Model(lambda x, a: a * x[:, 0], [parameter("a")])),
        parameter("noise", -3),
    )
    gp = T.kernel(ScaleKernel(RBFKernel(active_dims=[0]) * MaternKernel(2.5, active_dims=[1])))
    # A basis hides the fact that the noise is equal, and so forces the dense path.
    fast, dense = (tc.Problem([tc.Constraint([comparison], [gp, T.noise(log_noise, basis=b)])]) for b in (None, 1.0))
    assert "Kronecker" in str(fast) and "dense" in str(dense)
    theta = fast.probes[:1]
    torch.testing.assert_close(*(value_and_gradient(p.log_posterior, theta) for p in (fast, dense)))
    times = (timing.seconds(lambda p=p: value_and_gradient(p.log_posterior, theta), repeats=9) for p in (dense, fast))
    report("a 40 by 50 grid: dense / Kronecker", *times)


if __name__ == "__main__":
    print(timing.processor())
    modes()
    many_comparisons()
    processes("a GP on 500 points, batch of 8 / direct torch", 1, 500, 8)
    processes("300 GPs on 20 points, batch of 16 / direct torch", 300, 20, 16)
    kronecker()
    scaling()
