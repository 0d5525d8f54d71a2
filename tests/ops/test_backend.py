import subprocess
import sys

import pytest

import torchcal as tc
from torchcal import TorchcalWarning
from torchcal.ops import backend


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "_CUDA_LIBRARY", tmp_path / "libtorchcal_cuda.so")
    monkeypatch.setattr(backend, "_cuda", backend._cuda.__wrapped__)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "reason"), [("why_no_cuda.txt", "not built, as nvcc is old"), ("libtorchcal_cuda.so", "do not load")]
)
def test_missing_cuda_kernels_give_way_to_the_twins_and_say_why(folder, name, reason):
    (folder / name).write_text("nvcc is old")
    assert reason in tc.ops.cuda_status()
    with pytest.warns(TorchcalWarning, match=reason):
        assert not backend.has_kernels.__wrapped__("cuda")


ELSEWHERE = """
import os, sys, warnings
import matplotlib.figure, pandas, psutil, pyro, scipy.stats, torch  # which have their own ways for Windows
for name in ("sysconf", "fork", "sched_getaffinity", "getuid", "uname", "pread", "posix_fallocate"):
    vars(os).pop(name, None)
sys.modules.update(dict.fromkeys(["torchcal.ops._cpu", "pwd", "resource", "termios"]))
import torchcal as tc
from torchcal import memory
assert memory.installed_memory() > 0
with warnings.catch_warnings(record=True, action="always") as caught:
    exec(sys.argv[1])
assert ["native module does not load" in str(w.message) for w in caught] == [True], caught
print(result)
"""
WORK = """
import numpy as np
from torchcal.reactions import Reaction, potentials
arguments = lambda _, depth: ((depth, 4.2, 0.65, 5.0, 4.2, 0.65, 3.0, 4.2, 0.55),)
model = tc.reactions.ElasticXS("dXS/dA", potentials.central, None, arguments, [tc.Parameter("V", bounds=(45, 46))])
meta = {"reaction": Reaction((40, 20), (1, 0)), "Elab": 14.0}
result = sum(float(model(np.array([0.5]), depth, meta=meta)[0]) for depth in (45.2, 45.4))
"""


def test_without_the_native_module_or_posix_the_twins_stand_in_with_one_warning():
    child = subprocess.run([sys.executable, "-c", ELSEWHERE, WORK], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    exec(WORK, native := {"tc": tc})
    assert float(child.stdout) == pytest.approx(native["result"], rel=1e-8)
