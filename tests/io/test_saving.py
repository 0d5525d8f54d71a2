"""Every result comes back from its file, and a disk or another program cannot spoil one unnoticed."""

import dataclasses
import errno

import arviz
import numpy as np
import pytest
import simple
import xarray as xr
from formats import samples
from numpy.testing import assert_array_equal, assert_equal

import torchcal as tc
from torchcal.diagnostics import LogZ
from torchcal.io import netcdf
from torchcal.workflows.outliers import Rejected


def results():
    w, posterior, verdict = tc.workflows, samples.posterior(), tc.Verdict(["Bad."], ["Note."])
    comparison = simple.comparison(label="run 5")
    left_out = w.LeftOut(comparison, posterior, simple.Y, np.outer([0.9, 1.1], simple.Y), -3.0, 0.1)
    return [
        samples.mode(),
        samples.cut_posterior(),
        left_out,
        w.Stacking({"a.1": 0.25, "2": 0.75}, {"a.1": [left_out], "2": [left_out]}),
        w.EvidenceTable({"line": LogZ(-3.5, 0.1)}, {"line": posterior}),
        w.SafeBayes(0.5, {1.0: 3.0, 0.5: 2.0}, posterior, verdict),
        w.Rejection(simple.problem(), posterior, [Rejected(comparison, 2, 4.5, 1)], verdict),
        w.Calibration(np.arange(6).reshape(3, 2), np.arange(3), ["m", "b"], 9, verdict),
    ]


def described(value):
    if dataclasses.is_dataclass(value) and not isinstance(value, tc.Comparison):
        return type(value), {f.name: described(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict | list | tuple):
        return type(value), [described(item) for item in (value.items() if isinstance(value, dict) else value)]
    return repr(value) if isinstance(value, tc.Problem | tc.Comparison) else value


@pytest.mark.parametrize("result", results(), ids=lambda result: result.KIND)
def test_a_result_comes_back_whole(result, tmp_path):
    result.save(tmp_path / "result.nc")
    loaded = type(result).load(tmp_path / "result.nc")
    assert_equal(described(loaded), described(result))
    assert loaded.verdict == result.verdict and repr(loaded)
    xr.open_datatree(tmp_path / "result.nc", engine="h5netcdf").close()


@pytest.mark.parametrize("limit", [0, 3000, 9000])
def test_a_full_disk_is_an_error_that_leaves_the_old_file(limit, tmp_path):
    resource = pytest.importorskip("resource")
    (path := tmp_path / "fit.nc").write_text("old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(OSError, match=r"no room to write .*fit\.nc") as caught:
            samples.posterior().save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.EFBIG and [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.fixture
def in_arviz(tmp_path):
    samples.posterior().save(tmp_path / "first.nc")
    return arviz.from_netcdf(tmp_path / "first.nc")


def test_a_posterior_that_arviz_saved_again_with_more_in_it(in_arviz, tmp_path):
    in_arviz.posterior["twice"] = 2 * in_arviz.posterior["V_W"]
    in_arviz.to_netcdf(str(tmp_path / "again.nc"))
    loaded = tc.Posterior.load(tmp_path / "again.nc")
    assert_array_equal(loaded.chains, samples.posterior().chains)
    assert loaded.summary() == samples.posterior().summary()


def test_draws_that_were_changed_in_arviz_do_not_keep_their_verdict(in_arviz, tmp_path):
    in_arviz.posterior["V_W"] = in_arviz.posterior["V_W"] + 1e-9
    in_arviz.to_netcdf(str(tmp_path / "again.nc"))
    with pytest.raises(tc.InputError, match="values have changed"):
        tc.Posterior.load(tmp_path / "again.nc")


def test_damage_to_a_file_that_arviz_saved(in_arviz, tmp_path, monkeypatch):
    monkeypatch.setattr(netcdf, "_TRIAL_SECONDS", 2)
    in_arviz.to_netcdf(str(path := tmp_path / "again.nc"))
    whole = path.read_bytes()
    heap = whole.index(b"GCOL") + 16  # zeros in a global heap make HDF5 loop
    for content in (whole[:-100], whole[:heap] + bytes(128) + whole[heap + 128 :], whole.replace(b"Too sh", b"Not sh")):
        path.write_bytes(content)
        with pytest.raises(tc.InputError, match="damaged"):
            tc.Posterior.load(path)
