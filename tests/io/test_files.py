"""Every format against files that are not what they should be, and writing that is cut short."""

import pickle
import shutil

import numpy as np
import pytest
import torch
import xarray as xr
from formats import samples
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import torchcal as tc
from torchcal.io import Format, Savable, SavedFields, atomic_path

CLASSES = {
    "posterior": tc.Posterior,
    "gam": tc.smoothing.GAM,
    "smoothing_fit": tc.smoothing.Fit,
    "transformation": tc.conditional.TransformationModel,
    "covariance": tc.conditional.ConditionalCovariance,
    "marginal_slope": tc.conditional.MarginalSlope,
    "emulator": tc.Emulator,
    "local_linear": tc.preimage.LocalLinear,
}
CHECKPOINT = samples.HERE / "checkpoint_1.pt"
(RUN,) = samples.RUNS.iterdir()
READERS = {samples.HERE / f"{name}_1.nc": cls.load for name, cls in CLASSES.items()} | {
    CHECKPOINT: lambda path: tc.sample(samples.line(), checkpoint=path, **samples.SETTINGS),
    RUN: lambda path: tc.simulate(max, [[2, 3]], path.parent, version="first"),
}
every_format = pytest.mark.parametrize("sample", READERS, ids=lambda path: path.name[:16])


def test_every_savable_class_has_a_sample():
    def below(cls):
        return {cls}.union(*map(below, cls.__subclasses__()))

    savable = {cls for cls in below(Savable) if cls.__module__.startswith("torchcal") and "KIND" in vars(cls)}
    assert savable - below(SavedFields) == set(CLASSES.values())
    assert len({cls.KIND for cls in savable}) == len(savable)


@every_format
def test_an_empty_truncated_or_foreign_file_is_named_and_kept(sample, tmp_path):
    whole, path, other = sample.read_bytes(), tmp_path / sample.name, tmp_path / "other"
    contents = [b"", b"x,y\n1,2\n", pickle.dumps({}), whole[:4], whole[:100], whole[: len(whole) // 2], whole[:-1]]
    for write in (
        lambda file: xr.Dataset({"y": ("x", [1.0])}).to_netcdf(file, engine="h5netcdf"),
        lambda file: np.savez(file, y=[1.0]),
        lambda file: np.save(file, [1.0]),
        lambda file: torch.save([torch.ones(1)], file),
    ):
        with other.open("w+b") as file:
            write(file)
        contents.append(other.read_bytes())
    for content in contents:
        path.write_bytes(content)
        with pytest.raises(tc.InputError, match=rf"{sample.name} is damaged, or is not a saved"):
            READERS[sample](path)
        assert path.read_bytes() == content


@every_format
def test_a_newer_format_is_refused(sample, tmp_path, monkeypatch):
    path, newer = tmp_path / sample.name, {"torchcal_format": 99, "torchcal_version": "9.1"}
    if sample == RUN:
        np.savez(path, torchcal_kind="simulation run", **newer)
    elif sample == CHECKPOINT:
        torch.save({"torchcal_kind": "checkpoint", **newer}, path)
    else:
        model = READERS[sample](sample)
        monkeypatch.setattr(Format, "header", lambda self: {"torchcal_kind": self.kind, **newer})
        model.save(path)
    with pytest.raises(tc.InputError, match=r"format 99, from torchcal 9\.1.*Upgrade"):
        READERS[sample](path)


@pytest.mark.parametrize("name", CLASSES)
def test_another_kind_of_model_is_named(name):
    other = "gam" if name == "posterior" else "posterior"
    with pytest.raises(tc.InputError, match=f"is a saved {CLASSES[name].KIND}, not a saved {CLASSES[other].KIND}"):
        CLASSES[other].load(samples.HERE / f"{name}_1.nc")


def test_a_changed_byte_or_a_block_of_zeros_is_noticed_anywhere(tmp_path):
    whole, path = (samples.HERE / "posterior_1.nc").read_bytes(), tmp_path / "fit.nc"
    for start in range(0, len(whole), 128):
        for patch in (bytes([whole[start] ^ 1]), b"\1" + bytes(127)):
            if (content := (whole[:start] + patch + whole[start + len(patch) :])[: len(whole)]) != whole:
                path.write_bytes(content)
                with pytest.raises(tc.InputError, match="damaged"):
                    tc.Posterior.load(path)


def test_a_checkpoint_of_a_sampler_with_another_state_is_refused(tmp_path):
    samples.write_checkpoint(path := tmp_path / "run.pt", {}, 1 / 3)
    stored = torch.load(path)
    stored["state"]["Snapshot"]["history"] = []
    torch.save(stored, path)
    before = path.read_bytes()
    with pytest.raises(tc.InputError, match="kept another state"):
        READERS[CHECKPOINT](path)
    assert path.read_bytes() == before


def test_a_run_under_another_runs_name_is_refused(tmp_path):
    tc.simulate(max, [[1, 1]], tmp_path, version="first")
    shutil.copy(RUN, next(tmp_path.iterdir()))
    with pytest.raises(tc.InputError, match="another point"):
        tc.simulate(max, [[1, 1]], tmp_path, version="first")


def test_a_missing_file_and_an_unfitted_model(tmp_path):
    with pytest.raises(FileNotFoundError):
        tc.Emulator.load(tmp_path / "none.nc")
    formulas = CLASSES["gam"]("y ~ x"), CLASSES["transformation"]("y ~ x"), CLASSES["marginal_slope"]("y ~ x", "z")
    for model in (*formulas, *(CLASSES[name]() for name in ("covariance", "emulator", "local_linear"))):
        with pytest.raises(tc.InputError, match="fitted"):
            model.save(tmp_path / "none.nc")
    assert not list(tmp_path.iterdir())


class Holder(Savable):
    KIND = "Holder"

    def __init__(self, content):
        self.content = content

    def record(self):
        return self.content

    @classmethod
    def from_record(cls, record):
        return cls(record)


ARRAYS = arrays(st.sampled_from(["f8", "f4", "i8", "i4", "?"]), array_shapes(min_dims=0, min_side=0, max_side=3))
PLAIN = st.none() | st.integers() | st.floats() | st.text()


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(ARRAYS | PLAIN, max_size=4), st.dictionaries(st.text(), PLAIN, max_size=3))
def test_any_record_comes_back(tmp_path_factory, values, named):
    Holder(record := {"fit": {"values": values}, "named": named}).save(path := tmp_path_factory.mktemp("any") / "a.nc")
    loaded = Holder.load(path).content
    np.testing.assert_equal(loaded, record)
    assert [getattr(v, "dtype", None) for v in loaded["fit"]["values"]] == [getattr(v, "dtype", None) for v in values]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "result.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_saving_follows_a_link_keeps_permissions_and_knows_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (real := tmp_path / "real.nc").touch(0o600)
    (tmp_path / "link.nc").symlink_to(real)
    samples.posterior().save("~/link.nc")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link.nc", "real.nc"]
    assert tc.Posterior.load("~/real.nc").evaluations == 99 and real.stat().st_mode & 0o777 == 0o600
    with pytest.raises(tc.InputError, match="is a folder"):
        samples.posterior().save(tmp_path)
