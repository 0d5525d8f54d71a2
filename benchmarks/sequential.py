"""ODEs and recurrences against diffrax, NumPyro and jax.lax.scan, on one thread. JAX's compile time is not counted.

python benchmarks/sequential.py [gradients] [stiff] [parameters] [scan] [fit --data lotka_volterra.json] [population]
"""

# ruff: noqa: E402
import timing  # isort: skip

import argparse
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import torch
from scipy import stats

import torchcal as tc

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from odes import HIRES_RATES, HIRES_START, hires, predation

jax.config.update("jax_enable_x64", True)
torch.set_num_threads(1)
ROWS = 64
PI = {"pcoeff": 0.4, "icoeff": 0.3}  # the control of steps that diffrax advises for stiff problems


def our_gradient(rhs, initial, t, theta, rtol=1e-6):
    """Of the log likelihood of every state, as a sampler asks for it."""
    params = [tc.Parameter(f"p{i}", stats.lognorm(0.1, scale=value)) for i, value in enumerate(theta[0])]
    ode = tc.ODEModel(rhs, initial, params, rtol)
    count = len(initial(*theta[0]))
    data = tc.Dataset(t, np.zeros(len(t)), 1.0)
    problem = tc.Problem([tc.Constraint([tc.Comparison(data, ode.output(i)) for i in range(count)])])
    rows = torch.tensor(theta, requires_grad=True)
    return lambda: torch.autograd.grad(problem.log_likelihood(rows).sum(), rows)[0].numpy()


def their_gradient(rhs, initial, t, solver, mode, floor, theta, rtol):
    is_implicit = isinstance(solver, diffrax.AbstractImplicitSolver)

    def log_likelihood(values):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, values: jnp.stack(rhs(t, y, *values))),
            solver,
            0.0,
            t[-1],
            None,
            jnp.array(initial(*values), dtype=float),
            values,
            saveat=diffrax.SaveAt(ts=t),
            stepsize_controller=diffrax.PIDController(rtol, floor * rtol, **(PI if is_implicit else {})),
            adjoint=diffrax.ForwardMode() if mode == "forward" else diffrax.RecursiveCheckpointAdjoint(256),
            max_steps=4096,
            throw=False,
        )
        return -jnp.sum(solution.ys**2) / 2

    return jax.vmap((jax.jacfwd if mode == "forward" else jax.grad)(log_likelihood))(theta)


def compare_gradients(name, rhs, initial, t, centre, solvers, floor, our_rtol):
    """Each of diffrax's ways gets the loosest tolerance, in steps of √10, that is at most twice our error."""
    theta = np.array(centre) * np.exp(0.1 * np.random.default_rng(0).normal(size=(ROWS, len(centre))))
    exact = our_gradient(rhs, initial, t, theta, our_rtol / 1e4)() * theta

    def error(gradient):
        return np.median(np.abs(gradient * theta - exact).max(1) / np.abs(exact).max(1))

    ours = our_gradient(rhs, initial, t, theta, our_rtol)
    our_error, our_time = error(ours()), timing.seconds(ours, 5)
    print(f"{name}: torchcal {1e6 * our_time / ROWS:.1f} µs a row, error {our_error:.1e}")
    for solver in solvers:
        for mode in ("forward", "reverse"):
            at = partial(jax.jit(partial(their_gradient, rhs, initial, t, solver, mode, floor)), theta)
            for rtol in 10.0 ** -np.arange(-1.5 - np.log10(our_rtol), 9, 0.5):
                if (their_error := error(np.asarray(at(rtol)))) <= 2 * our_error:
                    break
            seconds = timing.seconds(lambda at=at, rtol=rtol: at(rtol).block_until_ready(), repeats=3)
            print(
                f"  diffrax {type(solver).__name__}, {mode}, rtol {rtol:.0e}: {1e6 * seconds / ROWS:.1f} µs a row, "
                f"error {their_error:.1e}, {seconds / our_time:.1f} times ours",
                flush=True,
            )


def gradients():
    start = [0.55, 0.028, 0.8, 0.024, 34.0, 5.9]
    compare_gradients(
        "Lotka-Volterra",
        predation,
        lambda *v: v[4:],
        np.arange(21.0),
        start,
        [diffrax.Tsit5(), diffrax.Dopri8()],
        1.0,
        1e-6,
    )


def stiff():
    t = np.array([1, 2, 5, 10, 20, 50, 100, 200, 321.8122])
    compare_gradients("HIRES", hires, lambda *_: HIRES_START, t, HIRES_RATES, [diffrax.Kvaerno5()], 1e-3, 1e-4)


def parameters():
    """A chain of 10 states whose rates are sums of more and more parameters, so that a step's own work is the same."""
    for count in (10, 100, 1000):
        weights = tc.Parameter("w", stats.norm(1, 0.1), shape=count)

        def rhs(t, y, w):
            flow = w.reshape(10, -1).mean(1) * y / (1 + y)
            return flow.roll(1) - flow

        predictor = tc.ODEModel(rhs, np.arange(1.0, 11), [weights], output=0).bind(np.arange(1.0, 21))
        rows = torch.tensor(np.random.default_rng(0).normal(1, 0.1, (ROWS, count)), requires_grad=True)
        seconds = timing.seconds(lambda f=predictor, rows=rows: torch.autograd.grad(f(rows).sum(), rows), 3)
        print(f"{count} parameters: {1e6 * seconds / ROWS:.1f} µs a row")


def scan():
    """The log likelihood of 10,000 points, and its gradient."""
    y = np.random.default_rng(0).normal(size=10_000)

    def garch(scan, xp, y, theta):
        omega, alpha, beta = theta

        def step(carry, r):
            variance, total = carry
            return (omega + alpha * r**2 + beta * variance, total - xp.log(variance) - r**2 / variance), None

        return scan(step, (1.0, 0.0), y)[0][1]

    def kalman(scan, xp, y, theta):
        move, spread = xp.asarray([[1.0, 1.0], [0.0, 1.0]], dtype=y.dtype), xp.diag(theta[:2])

        def step(carry, y):
            mean, cov = carry
            variance, surprise = cov[0, 0] + theta[2], y - mean[0]
            gain = cov[0] / variance
            cov = move @ (cov - xp.outer(gain, cov[0])) @ move.T + spread
            return (move @ (mean + gain * surprise), cov), -xp.log(variance) - surprise**2 / variance

        return scan(step, (xp.zeros(2, dtype=y.dtype), xp.eye(2, dtype=y.dtype)), y)[1].sum()

    for model in (garch, kalman):
        for rows in (1, ROWS):
            theta = np.array([0.1, 0.2, 0.7]) * np.random.default_rng(1).uniform(0.9, 1.1, (rows, 3))
            theta = theta if rows > 1 else theta[0]
            ours = partial(model, tc.scan, torch, torch.tensor(y))
            theirs = jax.value_and_grad(partial(model, jax.lax.scan, jnp, jnp.asarray(y)))
            ours, theirs = (torch.vmap(ours), jax.jit(jax.vmap(theirs))) if rows > 1 else (ours, jax.jit(theirs))
            point = torch.tensor(theta, requires_grad=True)
            runs = (
                lambda ours=ours, point=point: torch.autograd.grad(ours(point).sum(), point)[0].numpy(),
                lambda theirs=theirs, theta=theta: np.asarray(theirs(theta)[1]),
            )
            np.testing.assert_allclose(runs[0](), runs[1](), rtol=1e-8)
            our_time, their_time = (timing.seconds(run, 3) for run in runs)
            times = f"{1e3 * our_time:.2f} ms, jax {1e3 * their_time:.2f} ms"
            print(f"{model.__name__}, {rows} row(s): {times}, {their_time / our_time:.1f} times ours")


def fit(data):
    import arviz_stats.base
    import numpyro
    import numpyro.distributions as dist

    t, hare, lynx = (np.array(data[name], dtype=float) for name in ("t", "hare", "lynx"))
    priors = {"alpha": (1, 0.5), "beta": (0.05, 0.05), "gamma": (1, 0.5), "delta": (0.05, 0.05)}

    start = time.process_time()
    rates = [tc.Parameter(name, stats.norm(*prior), bounds=(0, None)) for name, prior in priors.items()]
    ode = tc.ODEModel(
        predation, lambda *v: v[4:], rates + [tc.Parameter(name, stats.lognorm(1, scale=10)) for name in "uv"]
    )
    comparisons = [
        tc.Comparison(tc.Dataset(t, y), ode.output(i), tc.transforms.log) for i, y in enumerate([hare, lynx])
    ]
    noise = [
        tc.terms.noise(tc.Parameter(f"sigma{i}", stats.lognorm(1, scale=np.exp(-1))), log=False, on=c)
        for i, c in enumerate(comparisons)
    ]
    posterior = tc.sample(tc.Problem([tc.Constraint(comparisons, noise)]), seed=0, progress=False)
    seconds = time.process_time() - start
    our_rate = posterior.statistics["ess_bulk"].min() / seconds
    print(
        f"torchcal: {seconds:.1f} s, {our_rate:.0f} effective samples a second, converged={posterior.converged}",
        flush=True,
    )

    def program():
        values = [numpyro.sample(name, dist.TruncatedNormal(*prior, low=0)) for name, prior in priors.items()]
        first = numpyro.sample("first", dist.LogNormal(np.log(10), 1).expand([2]))
        sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]))
        path = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, values: jnp.stack(predation(t, y, *values))),
            diffrax.Tsit5(),
            0.0,
            t[-1],
            None,
            first,
            values,
            saveat=diffrax.SaveAt(ts=t),
            stepsize_controller=diffrax.PIDController(1e-6, 1e-6),
            adjoint=diffrax.ForwardMode(),
            max_steps=1000,
            throw=False,
        ).ys
        numpyro.sample("y", dist.LogNormal(jnp.log(path), sigma), obs=np.stack([hare, lynx], 1))

    kernel = numpyro.infer.NUTS(
        program, dense_mass=True, forward_mode_differentiation=True, init_strategy=numpyro.infer.init_to_median
    )
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=500, num_samples=1000, progress_bar=False)
    for label, seed in (("with its compile time", 0), ("compiled", 1)):
        start = time.process_time()
        mcmc.run(jax.random.key(seed))
        draws = np.column_stack(list(mcmc.get_samples().values()))
        seconds = time.process_time() - start
        rate = min(arviz_stats.base.array_stats.ess(column[None]) for column in draws.T) / seconds
        print(
            f"NumPyro, {label}: {seconds:.1f} s, {rate:.0f} a second; ours is {our_rate / rate:.1f} times that",
            flush=True,
        )


def population(subjects=50):
    """Two compartments and an oral depot, with each subject's own clearance and volume, and 3 to 7 doses."""
    rng = np.random.default_rng(0)

    def rhs(t, y, logs, spread, effects, meta):
        ka, exchange, back = logs[2:].exp()
        clearance, volume = (logs[:2] + spread * effects[meta["subject"]]).exp()
        gut, blood, tissue = y
        moved = exchange * blood - back * tissue
        return -ka * gut, ka * gut - clearance / volume * blood - moved, moved

    def concentration(y, logs, spread, effects, meta):
        return y[1] / (logs[1] + spread[1] * effects[meta["subject"], 1]).exp()

    truth = [np.log([4.0, 30.0, 1.2, 0.3, 0.15]), np.array([0.3, 0.2]), rng.normal(size=(subjects, 2))]
    params = [
        tc.Parameter("logs", stats.norm(np.log([5.0, 25.0, 1.0, 0.2, 0.2]), 0.5), shape=5),
        tc.Parameter("spread", stats.halfnorm(scale=0.5), shape=2),
        tc.Parameter("effects", stats.norm(0, 1), shape=(subjects, 2)),
    ]
    model = tc.ODEModel(rhs, [0.0, 0.0, 0.0], params, doses=tc.Dose("at", 0, "mg"), output=concentration)
    sets = []
    for i in range(subjects):
        meta = {"subject": i, "at": 12.0 * np.arange(rng.integers(3, 8)), "mg": rng.choice([100.0, 200.0])}
        t = np.r_[0.5, 1, 2, 4, 8, meta["at"][-1] + np.array([-0.5, 1, 4, 12, 24])] + rng.uniform(-0.1, 0.1, 10)
        sets.append(tc.Dataset(t, model(t, *truth, meta=meta) * np.exp(0.1 * rng.normal(size=10)), meta=meta))
    start = time.process_time()
    comparisons = [tc.Comparison(data, model, tc.transforms.log) for data in sets]
    noise = tc.terms.noise(tc.Parameter("sigma", stats.halfnorm(scale=0.3)), log=False)
    problem = tc.Problem([tc.Constraint(comparisons, [noise])])
    print(*str(problem).splitlines()[-2:], f"set-up {time.process_time() - start:.1f} s", sep="\n", flush=True)
    posterior = tc.sample(problem, "hmc", seed=0, ess=400, chains=4, progress=False)
    print(f"{time.process_time() - start:.0f} s, converged={posterior.converged}", *posterior.messages)
    print(f"{posterior.evaluations} gradients, least bulk ESS {posterior.statistics['ess_bulk'].min():.0f}")
    print(
        "errors of the typical values, in sd:",
        ((posterior["logs"].mean(0) - truth[0]) / posterior["logs"].std(0)).round(1),
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gradients, stiff, parameters, scan, fit, population)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--data", type=Path, help="JSON whose `data` has the Hudson's Bay series: t, hare and lynx")
    options = parser.parse_args()
    print(timing.processor())
    for name in options.parts or parts:
        if name != "fit":
            parts[name]()
        elif options.data:
            fit(json.loads(options.data.read_text())["data"])
