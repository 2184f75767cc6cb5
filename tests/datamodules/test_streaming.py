"""Data that may be larger than memory, and a cache that several runs share."""

import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch

from datamodules import FileData, InputError, PartialData
from datamodules.cache import cached


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FIELDFIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def on_disk(tensor):
    """Whether its memory is a mapped file."""
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        spans = [(line.split()[0].split("-"), "/cache/" in line) for line in maps]
    return any(int(a, 16) <= tensor.data_ptr() < int(b, 16) and named for (a, b), named in spans)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")  # noqa: PTH110
@pytest.mark.parametrize("form", ["npz", "h5", "many"])
def test_a_large_field_streams_from_disk_and_reads_the_same(form, home, tmp_path, monkeypatch):
    t, x = np.linspace(0, 1, 300), np.linspace(0, 2 * np.pi, 129)
    runs = np.sin(x[:, None] + t * np.arange(1, 61)[:, None, None]).astype(np.float32)
    shared = {"t": t, "x": x, "u": np.cos(t)}
    if form == "many":
        for index, run in enumerate(runs):
            np.savez(tmp_path / f"{index:02}.npz", s=run, **shared)
    elif form == "npz":
        np.savez_compressed(tmp_path / "all.npz", s=np.asfortranarray(runs), **shared)
    else:
        with h5py.File(tmp_path / "all.h5", "w") as file:
            file.update(s=runs, **shared)

    def read():
        return FileData(str(tmp_path / "*.*"), "t", states="s", controls="u", space=["x"]).splits

    usual = read()
    monkeypatch.setattr("datamodules.spill.LARGE", 2**20)
    tracemalloc.start()
    streamed = read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < runs.nbytes / 3
    for one, other in zip(usual[:3], streamed[:3], strict=True):
        assert on_disk(other.states)
        assert torch.equal(one.states, other.states)
        assert torch.equal(one.control(one.times), other.control(other.times))
    assert not list(home.iterdir())


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")  # noqa: PTH110
def test_generated_fields_stay_on_disk_with_their_noise(home):
    clean, noisy = (PartialData("dr", 3, 1, 1, 50, noise=n).observed().states for n in (0, 0.1))
    assert on_disk(clean) and on_disk(noisy)
    noise = (noisy - clean) / clean.abs().mean()
    assert float(noise.std()) == pytest.approx(0.1, rel=0.03)
    assert abs(float((noise[0] * noise[1]).mean())) < 1e-3


def rows_of_ones(rows):
    return torch.ones(len(rows), 3)


def test_two_runs_may_write_the_same_data_at_once(home):
    both = threading.Barrier(2, timeout=10)

    def make(rows):
        both.wait()
        return rows_of_ones(rows)

    with ThreadPoolExecutor(2) as pool:
        results = [*pool.map(lambda _: cached("a", 0, (4, 3), "float32", make, 1), range(2))]
    assert all(torch.equal(result, torch.ones(4, 3)) for result in results)
    assert len([*home.iterdir()]) == 1


def test_a_writer_that_stops_leaves_nothing_that_is_read_or_stays(home):
    def stopping(rows):
        if rows[0] == 2:
            assert not [*home.glob("a-*")]
            raise KeyboardInterrupt
        return rows_of_ones(rows)

    with pytest.raises(KeyboardInterrupt):
        cached("a", 0, (4, 3), "float32", stopping, 1)
    killed, busy = (home / f".a.{name}.partial.bin" for name in ("killed", "busy"))
    killed.touch(), busy.touch()
    os.utime(killed, (0, 0))
    assert torch.equal(cached("a", 0, (4, 3), "float32", rows_of_ones, 1), torch.ones(4, 3))
    assert busy.exists() and not killed.exists()


def test_data_that_the_disk_cannot_hold_are_refused_at_once(home):
    with pytest.raises(InputError, match="FIELDFIT_CACHE"):
        cached("a", 0, (4, 2**50), "float32", rows_of_ones, 1)
    assert not list(home.iterdir())


@pytest.mark.parametrize("read_only", [0, 2**30])
def test_no_reader_changes_the_cache(read_only, home, monkeypatch):
    monkeypatch.setattr("datamodules.cache.READ_ONLY", read_only)
    first = cached("a", 0, (4, 3), "float32", rows_of_ones, 1)
    if read_only:
        first += 1
    assert torch.equal(cached("a", 0, (4, 3), "float32", rows_of_ones, 1), torch.ones(4, 3))
