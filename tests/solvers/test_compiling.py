"""The cache of compiled code, with an entry that takes a moment to compile."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from solvers.compiled import compiling

NOTICE = "Compiling the solver. This happens only once.\n"
PROGRAM = """
import numpy as np
from compiling import entry

@entry
def double(values):
    values[0] *= 2

values = np.ones(1)
double(values)
double(values)
print(values[0])
"""


@pytest.fixture
def install(tmp_path):
    """A folder with a copy of the module, which spares each run the import of torch."""
    (folder := tmp_path / "install").mkdir()
    shutil.copy(compiling.__file__, folder)
    (folder / "tiny.py").write_text(PROGRAM)
    return folder


def start(install):
    variables = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    home = str(install.parent / "home")
    return subprocess.Popen(
        [sys.executable, install / "tiny.py"],
        env=variables | {"HOME": home, "XDG_CACHE_HOME": home},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def notice_of(process):
    out, err = process.communicate(timeout=120)
    assert out == "4.0\n", err
    return err


def forbid(folder: Path):
    """A file in its place stops root too, as permissions would not."""
    folder.touch()


def test_two_first_runs_at_once_leave_a_cache_that_lasts_until_any_source_changes(install):
    notices = {*map(notice_of, [start(install), start(install)])}
    assert notices - {""} == {NOTICE}
    assert notice_of(start(install)) == ""
    (install / "called.py").write_text("# another file of the kernel")
    assert notice_of(start(install)) == NOTICE


def test_a_read_only_install_caches_in_the_users_folder(install):
    forbid(install / "__pycache__")
    assert [notice_of(start(install)) for _ in range(2)] == [NOTICE, ""]
    assert list((install.parent / "home").rglob("*.nbi"))


def test_it_still_runs_where_nothing_can_be_written(install):
    forbid(install / "__pycache__")
    forbid(install.parent / "home")
    assert notice_of(start(install)) == NOTICE
