"""Work in several threads gives what it gives alone, and leaves the process as it was."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpytorch
import pytest
import simple
import torch
from numpy.testing import assert_array_equal

import torchcal as tc
from torchcal.modes import default_dtype, exclusive, unvalidated
from torchcal.seeds import seeded


@pytest.fixture(autouse=True)
def switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
    assert torch.get_default_dtype() == torch.float32 and gpytorch.settings.trace_mode.off()
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def together(jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result(120) for future in [pool.submit(job) for job in jobs]]


def test_a_mode_outlasts_the_thread_that_set_it():
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))

    def first():
        with default_dtype(torch.float64), unvalidated():
            first_is_in.set()
            assert second_is_in.wait(60)
        first_is_out.set()

    def second():
        assert first_is_in.wait(60)
        with default_dtype(torch.float64), unvalidated():
            second_is_in.set()
            assert first_is_out.wait(60)
            return torch.distributions.Normal(0.0, -1.0).scale.dtype

    assert together([first, second])[1] == torch.float64


def test_threads_that_need_different_dtypes_and_the_lock_take_turns():
    def job(outer, inner):
        for _ in range(300):
            with default_dtype(outer):
                with exclusive(), default_dtype(inner):
                    assert torch.ones(1).dtype == inner
                assert torch.ones(1).dtype == outer

    dtypes = torch.float32, torch.float64
    together([lambda a=a, b=b: job(a, b) for a in dtypes for b in dtypes])


def test_seeded_draws_are_each_threads_own():
    def draws(seed):
        with seeded(seed):
            return [torch.rand(()).item() for _ in range(2000)]

    assert together([lambda: draws(1), lambda: draws(2)]) == [draws(1), draws(2)]


def test_two_fits_at_once_repeat_their_fits_alone():
    def fit(likelihood):
        problem = simple.problem(likelihood=likelihood)
        posterior = tc.sample(problem, seed=0, ess=200, progress=False)
        return tc.predictive.predictive_draws(problem, posterior, seed=1)

    jobs = [lambda: fit(None), lambda: fit(tc.Pointwise(lambda ym, sd: torch.distributions.Normal(ym, 1.1 * sd)))]
    for found, job in zip(together(jobs), jobs, strict=True):
        assert_array_equal(found, job())


FIT = """
import multiprocessing, simple, torchcal as tc
tc.sample(simple.problem(), seed=0, ess=200)
tc.simulate(max, [[1, 2]])
multiprocessing.set_start_method("spawn")
"""


def test_a_fit_leaves_the_start_method_open():
    subprocess.run([sys.executable, "-c", FIT], cwd=Path(__file__).parent, check=True, timeout=300)
