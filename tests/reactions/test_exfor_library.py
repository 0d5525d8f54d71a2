"""Real entries."""

import re
import tarfile

import numpy as np
import pytest
import reference

import torchcal as tc
from torchcal.reactions import DuplicateDataWarning, KoningDelaroche, Reaction, read_exfor

ARCHIVE = "reactions/exfor_nucleon_elastic.tar.xz"
# Sets of five or more angles that are three times off Koning-Delaroche.
KNOWN = {"E1677002", "O0079002", "O0365003", "O0365006", "O0553008", "O0553010"}
KNOWN |= {"O0447009", "O0447011", "O0447013", "O0447014"}


@pytest.fixture(scope="module")
def library():
    with pytest.warns(DuplicateDataWarning):
        return read_exfor(reference.path(ARCHIVE))


def test_the_sixteen_tables():
    with pytest.warns(DuplicateDataWarning, match="C0076002 and C0624002"):
        found = read_exfor(reference.path("reactions/exfor"), superseded=True).measurements
    tables = reference.load("reactions/measurements/index.json")
    assert len(tables) == 16
    for table in tables:
        (m,) = (m for m in found if (m.subentry, m.Einc) == (table["subentry"], table["Elab_MeV"]) and not m.Ex)
        expected = np.genfromtxt(reference.path("reactions/measurements") / table["file"], delimiter=",")[1:]
        unit = 1000 if table["y_units"] == "mb/sr" else 1
        x, y, y_err = m.reported[:3] if table["angle_frame"] == "LAB" else (m.x, m.y, m.statistical_err)
        ours, theirs = (
            rows[np.lexsort(rows.T[1::-1])] for rows in (np.c_[x, unit * y, unit * y_err], np.nan_to_num(expected))
        )
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, err_msg=table["file"])
        assert m.quantity == table["quantity"] and (m.ExIAS is not None) == table["file"].startswith("pn")
        # 22847 lists a further 1%, which the table leaves out.
        norm = np.hypot(table["norm_err_fraction"] or 0, 0.01 * (m.subentry == "22847003"))
        assert m.systematic_norm_err == pytest.approx(norm)


def test_the_archive_is_accounted_for(library):
    numbers, plain = set(), set()
    with tarfile.open(reference.path(ARCHIVE)) as archive:
        texts = [archive.extractfile(member).read().decode() for member in archive if member.name.endswith(".x4")]
    for text in (part for entry in texts for part in re.split(r"(?m)^(?=SUBENT)", entry)[2:]):
        numbers.add(text[14:22])
        if re.search(r"(?m)^REACTION  .\([\w-]+\([NP],EL\)[\w-]*,,(DA|DA,,RTH|POL/DA,,ANA)(,+EXP)?\)", text):
            plain.add(text[14:22])
    imported = {m.subentry for m in library.measurements}
    assert len(texts) == 378 and imported | {s.subentry for s in library.skipped} >= numbers
    assert len(plain & imported) > 0.9 * len(plain) > 1000
    assert dict(library.skipped)["22847003"] == "superseded by 22987004"


@pytest.mark.filterwarnings("ignore::torchcal.RangeWarning")
def test_units_and_frames_against_koning_delaroche(library):
    """One distribution of each subentry here; benchmarks/global_potential.py --survey compares them all."""
    chosen = {
        (m.subentry, m.quantity): m
        for m in library.measurements
        if m.projectile.A == 1 and m.target.A > 4 and m.is_elastic and 10 <= (m.Einc or 0) <= 200 and len(m.y) >= 5
    }
    ratios, off = [], set()
    for m in (m for m in chosen.values() if m.quantity.startswith("dXS")):
        data = tc.from_measurement(m, Reaction(m.target, m.projectile))
        ratios.append(np.median(data.y / KoningDelaroche(m.quantity, [], rtol=0.1).bind(data.x, data.meta)()))
        off |= set() if 1 / 3 < ratios[-1] < 3 else {m.subentry}
    assert len(ratios) > 400 and off <= KNOWN and np.median(ratios) == pytest.approx(1, abs=0.1)
