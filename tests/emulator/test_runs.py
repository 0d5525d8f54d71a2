import errno
import importlib
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.stats import qmc
from simple import normal

import torchcal as tc
from torchcal.emulator.digest import digest

DESIGN = np.arange(12.0).reshape(6, 2)


def test_a_design_fills_the_prior_and_extends():
    params = [tc.Parameter("a", bounds=(2, 5)), normal("w", shape=2)]
    design = tc.design(params, 64)
    unit = np.column_stack([(design[:, 0] - 2) / 3, stats.norm(0, 5).cdf(design[:, 1:])])
    assert (np.sort((64 * unit).astype(int), 0) == np.arange(64)[:, None]).all()
    assert qmc.discrepancy(unit) < ((5 / 4) ** 3 - (13 / 12) ** 3) / 64 / 10  # a tenth of that of random points
    np.testing.assert_array_equal(tc.design(params, 100)[:64], design)
    assert not np.isin(tc.design(params, 64, seed=1), design).any()


def test_a_design_follows_a_joint_prior():
    params, cov = [tc.Parameter("a"), tc.Parameter("b")], [[1, 0.9], [0.9, 1]]
    design = tc.design(params, 1024, priors=[(params, stats.multivariate_normal(cov=cov))])
    np.testing.assert_allclose(np.cov(design.T), cov, atol=0.03)


def test_a_column_never_goes_to_the_wrong_argument():
    design = tc.design([normal("width"), normal("height")], 4)
    for named in (design, design[design[:, 0] < 99], pd.DataFrame(DESIGN, columns=["width", "height"])):
        for simulator in (lambda height, width: 0, lambda width, centre=0, height=1: 0):
            with pytest.raises(tc.InputError, match=r"the design has \(width, height\)"):
                tc.simulate(simulator, named)
    np.testing.assert_array_equal(tc.simulate(lambda height, width: [width, height], design[:, ::-1]), design)
    assert type(2 * design) is np.ndarray and type(design.mean()) is np.float64


def test_an_interruption_loses_no_finished_run(tmp_path):
    calls = []

    def simulator(a, b):
        calls.append(a)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return [a + b, a * b]

    with pytest.raises(KeyboardInterrupt):
        tc.simulate(simulator, DESIGN, tmp_path, version="1")
    outputs = tc.simulate(simulator, DESIGN[::-1], tmp_path, version="1")
    assert calls == [0, 2, 4, 6, 10, 8, 6]
    np.testing.assert_array_equal(outputs[::-1], np.column_stack([DESIGN.sum(1), DESIGN.prod(1)]))


def test_a_process_that_dies_loses_no_finished_run_and_imports_stay_light(tmp_path):
    script = (
        "import os, sys, torchcal as tc\n"
        "tc.design\n"
        "assert not {'gpytorch', 'lightning'} & set(sys.modules)\n"
        "tc.simulate(lambda a: a if a < 2 else os._exit(7), [[0], [1], [2]], 'runs', version='1')"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == 7
    assert tc.simulate(lambda a: -a, [[0], [1], [2]], tmp_path / "runs", version="1")[:, 0].tolist() == [0, 1, -2]


def test_workers_are_other_processes_and_fill_the_cache(tmp_path):
    outputs = tc.simulate(lambda a, b: [a - 2 * b, os.getpid()], DESIGN, tmp_path, workers=2, version="1")
    np.testing.assert_array_equal(outputs[:, 0], DESIGN @ [1, -2])
    assert os.getpid() not in outputs[:, 1]
    np.testing.assert_array_equal(tc.simulate(lambda a, b: 1 / 0, DESIGN, tmp_path, version="1"), outputs)


def test_runs_of_a_changed_simulator_are_refused(tmp_path):
    def on(grid):
        return lambda a, b, power=1: a * grid**power

    tc.simulate(on(np.arange(3.0)), DESIGN, tmp_path)
    for changed in (on(np.arange(1.0, 4)), partial(on(np.arange(3.0)), power=2), lambda a, b: [a, a, a]):
        with pytest.raises(tc.InputError, match="another version") as refusal:
            tc.simulate(changed, DESIGN, tmp_path)
    assert tc.simulate(changed, DESIGN, tmp_path, version=str(refusal.value).split("'")[-2])[1].tolist() == [0, 2, 4]


def test_a_change_that_no_digest_sees_is_found_by_running_again(tmp_path):
    (limit := tmp_path / "limit.txt").write_text("100")
    design = np.arange(30.0)[:, None]

    def simulator(a):
        with (tmp_path / "calls.txt").open("a") as calls:
            calls.write("|")
        return min(1 + a, float(limit.read_text()))

    first = tc.simulate(simulator, design, tmp_path / "runs")
    np.testing.assert_array_equal(tc.simulate(simulator, design, tmp_path / "runs"), first)
    assert len((tmp_path / "calls.txt").read_text()) == 33
    for text, points, message in [
        ("29", design, "other outputs"),
        ("0.5", design + 99, "other"),
        ("", design, "fails"),
    ]:
        limit.write_text(text)
        with pytest.raises(tc.InputError, match=f"another version.*{message}") as refusal:
            tc.simulate(simulator, points, tmp_path / "runs")
    version = str(refusal.value).split("'")[-2]
    np.testing.assert_array_equal(tc.simulate(simulator, design, tmp_path / "runs", version=version), first)


def test_an_edit_to_a_helper_module_is_seen_wherever_it_acts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "outer_physics.py").write_text("from inner_physics import law\ndef response(a): return law(a)")

    def simulate(law):
        (tmp_path / "inner_physics.py").write_text(f"def law(a): return {law}")
        importlib.invalidate_caches()
        exec("import outer_physics\nrun = lambda a, b: outer_physics.response(a)", names := {"__name__": "script"})
        try:
            return tc.simulate(names["run"], DESIGN, tmp_path / "runs")[:, 0].tolist()
        finally:
            del sys.modules["outer_physics"], sys.modules["inner_physics"]

    assert simulate("a") == simulate("a  # in volts") == [0, 2, 4, 6, 8, 10]
    with pytest.raises(tc.InputError, match="another version"):
        simulate("a + (a == 4)")


def test_a_full_disk_loses_no_output(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(tc.TorchcalWarning, match="6 run.*not stored.*no room"):
        assert tc.simulate(max, DESIGN, tmp_path)[:, 0].tolist() == [1, 3, 5, 7, 9, 11]


SOURCE = """
settings = {"grid": [1, 2]}
def helper(a, x):
    return a * x
class Code:
    def __init__(self):
        self.mesh = 0.1
    def __call__(self, a):
        return [helper(a, x) * self.mesh for x in settings["grid"]]
simulator = Code()
"""


@pytest.mark.parametrize("edit", [("[1, 2]", "[1, 3]"), ("a * x", "a + x"), ("0.1", "0.2")])
def test_the_version_follows_settings_helpers_and_attributes(edit):
    def version(source):
        exec(source, names := {"__name__": "script"})
        return digest(names["simulator"])

    assert version(SOURCE) == version(SOURCE) != version(SOURCE.replace(*edit))


@pytest.mark.parametrize(
    "source",
    [
        "class Solver:\n    def run(self): return {}\nsetting = lambda: Solver().run()",
        "class Solver:\n    _mesh = {}\nsetting = Solver",
        "import functools\n@functools.cache\ndef setting(): return {}",
        "import pandas\nsetting = pandas.DataFrame(dict(x=[{}]))",
        "import types\nsetting = types.SimpleNamespace(mesh={})",
        "import torch\nsetting = torch.nn.Linear(1, 1, bias=False)\ntorch.nn.init.constant_(setting.weight, {})",
        "import numpy\nsetting = numpy.zeros(2).reshape({}, -1)",
        "setting = set(['a', 'b', {}])",
        "setting = range({})",
        "setting = b'{}'",
    ],
)
def test_the_version_follows_whatever_holds_a_setting(source):
    def version(value):
        exec(source.format(value) + "\nsimulator = lambda a: setting", names := {"__name__": "script"})
        return digest(names["simulator"])

    assert version(1) == version(1) != version(2)


def test_a_simulator_may_change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scratch").mkdir()
    tc.simulate(lambda a, b: os.chdir(tmp_path / "scratch") or a, DESIGN, "runs", version="1")
    assert len(list((tmp_path / "runs").iterdir())) == len(DESIGN)


def test_a_failed_run_spares_the_others_and_is_tried_again(tmp_path):
    with pytest.warns(tc.TorchcalWarning, match="1 of 6 runs failed.*ZeroDivisionError"):
        outputs = tc.simulate(lambda a, b: b / a, DESIGN, tmp_path, version="1")
    assert np.isnan(outputs[:, 0]).tolist() == [True] + 5 * [False]
    assert tc.simulate(lambda a, b: 9, DESIGN, tmp_path, version="1")[:2, 0].tolist() == [9, 1.5]


def test_mistakes_are_named(tmp_path):
    for simulator, design, message in [
        (lambda a, b: None, DESIGN, "must return real numbers"),
        (lambda a, b: np.ones(int(b)), DESIGN, "same number of outputs"),
        (lambda a: a, [1, 2], "shape"),
    ]:
        with pytest.raises(tc.InputError, match=message):
            tc.simulate(simulator, design)
    tc.simulate(max, DESIGN, tmp_path)
    next(tmp_path.iterdir()).write_bytes(b"PK\x03\x04")
    with pytest.raises(tc.InputError, match="is damaged"):
        tc.simulate(max, DESIGN, tmp_path)
