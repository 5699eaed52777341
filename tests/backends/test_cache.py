"""The compile cache: whatever happens to it costs only time."""

import errno
import os
import subprocess
import sys

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from monotensor.backends.ndarray import cache

X = np.ones((2, 8), np.float32)
ALONE = mt.NdArray(threads=1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MONOTENSOR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def was_cached(function, **options):
    fast = mt.specialize(function, X, backend=ALONE, **options)
    np.testing.assert_allclose(fast(X), function(mt.tensor(X)), atol=1e-6)
    return fast.metadata()["from_cache"]


def test_the_key_is_the_code_and_not_the_weights(folder):
    assert [was_cached(nn.Linear(8, 8)), was_cached(nn.Linear(8, 8)), was_cached(nn.Linear(8, 9))] == [0, 1, 0]
    assert [was_cached(lambda x, n=n: x * n) for n in (2.0, 3.0, 2.0)] == [0, 0, 1]
    assert not was_cached(lambda x: x * 2.0, target="x86_64-sse")


def test_a_damaged_or_foreign_entry_is_compiled_again(folder):
    was_cached(mt.exp)
    (entry,) = folder.iterdir()
    good = entry.read_bytes()
    was_cached(mt.tanh)
    (other,) = set(folder.iterdir()) - {entry}
    for bad in (b"", good[:100], good[:-1] + b"\1", other.read_bytes()):
        entry.write_bytes(bad)
        assert [was_cached(mt.exp), was_cached(mt.exp)] == [0, 1]


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file is in the way")
    assert [was_cached(mt.exp), was_cached(mt.exp)] == [0, 0]


def test_several_processes_may_fill_it_at_once(folder):
    script = "import monotensor as mt; assert mt.specialize(lambda x: x + 1, 1.0, backend=mt.NdArray(1))(2.0) == 3"
    children = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(3)]
    assert [child.wait() for child in children] == [0, 0, 0]
    assert len(list(folder.iterdir())) == 1


def test_trimming_drops_the_oldest_entries_and_nothing_else(tmp_path):
    names = [digit * 64 + ".object" for digit in "abc"] + ["notes.object"]
    for age, name in enumerate(names):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (0, 1000 - age))
    cache.trim(tmp_path, 250)
    assert sorted(path.name for path in tmp_path.iterdir()) == [names[0], names[1], names[3]]


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    def refuse(*_):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    was_cached(mt.exp)
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(cache, "write_atomically", refuse)
    assert [was_cached(mt.exp), was_cached(mt.tanh), was_cached(mt.tanh)] == [1, 0, 0]
