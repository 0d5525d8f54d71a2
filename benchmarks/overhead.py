"""What tracing or compiling a small density would gain over eager torch, in one call and in a whole fit."""

import timing  # isort: skip

import sys
import time
import warnings
from pathlib import Path

import torch

import torchcal as tc
from torchcal.inference.targets.target import Target

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import hard

ROWS = 64


def fx_trace(fn, z):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(fn)(z)


def compiled(fn, z):
    return torch.compile(fn)


@torch.no_grad()
def compare(name, way):
    case = hard.CASES[name]()
    fit = timing.seconds(lambda: tc.sample(case.build(), seed=0, progress=False), repeats=3)
    problem = case.build()
    z = Target(problem).draw(ROWS, 0)

    def density(z):
        theta, log_jacobian = problem.prior.bijection(z)
        return problem.prior(theta) + log_jacobian + problem.evaluate(theta).log_likelihood()

    eager = timing.seconds(lambda: density(z), 100)
    start = time.perf_counter()  # compilers are other processes
    faster = {"jit.trace": torch.jit.trace, "make_fx": fx_trace, "torch.compile": compiled}[way](density, z)
    torch.testing.assert_close(faster(z.flip(0)), density(z.flip(0)))
    set_up, call = time.perf_counter() - start, timing.seconds(lambda: faster(z), 100)
    print(
        f"{name}, {way}: a call of {ROWS} rows goes from {1e6 * eager:.0f} to {1e6 * call:.0f} µs, "
        f"after {set_up:.2f} s of set-up. A whole eager fit takes {fit:.2f} s."
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for way in sys.argv[1:] or ("jit.trace", "make_fx", "torch.compile"):
        try:
            compare("six_data_sets", way)
        except (RuntimeError, AssertionError) as error:
            print(f"{way} fails: {str(error).strip().splitlines()[0]}")
