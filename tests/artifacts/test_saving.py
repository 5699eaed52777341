"""Saving replaces an earlier artifact in one step, and nothing else."""

import compileall
import shutil
import sys
import tomllib

import numpy as np
import pytest

import monotensor as mt
from monotensor.artifacts import publish
from monotensor.codegen.samples import sample_sizes
from tests.artifacts.programs import imported

SPEC = mt.Spec((2,))


def save(folder, value=1, name="model"):
    weight = mt.Param(np.float32([value, value]))
    return mt.specialize(lambda x: x + weight.value, SPEC).save(folder, name, "x86_64-sse")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_saving_again_replaces_ours_and_keeps_theirs(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(publish, "_RENAME_EXCHANGE", -1)
    package = save(tmp_path)
    theirs = [tmp_path / "notes", package / "notes", package / "_runtime/notes", package / "data/__pycache__/a.pyc"]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (package / "link").symlink_to("missing")
    (package / "libmodel.so").write_bytes(b"damaged")
    assert imported(save(tmp_path, 5)).run(np.zeros(2, "float32")).tolist() == [5, 5]
    assert all(path.read_text() == "mine" for path in theirs) and (package / "link").is_symlink()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "notes", "pyproject.toml"]


def test_saving_for_another_target_leaves_nothing_of_the_first(tmp_path):
    compileall.compile_dir(save(tmp_path), quiet=1)
    package = mt.specialize(lambda x: -x, SPEC).save(tmp_path, target="wasm32")
    assert [path for path in tmp_path.rglob("*") if path.is_dir() or path.suffix in (".py", ".toml")] == [package]


def test_a_loaded_artifact_outlives_its_replacement(tmp_path):
    old = imported(save(tmp_path))
    package = save(tmp_path, 5)
    assert old.run(np.zeros(2, "float32")).tolist() == [1, 1]
    with pytest.raises(ValueError, match="restart"):
        imported(package)


def test_the_same_program_gives_the_same_bytes(tmp_path):
    first = contents(save(tmp_path).parent)
    assert contents(save(tmp_path).parent) == first


@pytest.mark.parametrize("edited", [False, True])
def test_what_we_did_not_write_is_refused(tmp_path, edited):
    (save(tmp_path) if edited else tmp_path / "model").mkdir(exist_ok=True)
    (tmp_path / "model/example.c").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(mt.FormatError, match="left alone"):
        save(tmp_path, 2)
    assert contents(tmp_path) == before


def test_a_failed_save_leaves_the_old_artifact(tmp_path, monkeypatch):
    before = contents(save(tmp_path).parent)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(publish, "_exchange", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, 2)
    assert contents(tmp_path) == before


def test_the_project_lists_what_is_there_until_somebody_edits_it(tmp_path):
    project = tmp_path / "pyproject.toml"
    shutil.rmtree(save(tmp_path, name="gone"))
    save(tmp_path)
    assert tomllib.loads(project.read_text())["tool"]["setuptools"]["packages"] == ["model", "model._runtime"]
    for text in (project.read_text().replace("0.1.0", "2.0"), "[project]\nname = 'mine'\n"):
        project.write_text(text)
        save(tmp_path, name="other")
        assert project.read_text() == text


@pytest.mark.parametrize("name", ["", "my-model", "../up", "1st", "class", "é", "a\n", "_a", "json", "numpy", "m", 3])
def test_a_bad_name_is_refused(tmp_path, name):
    with pytest.raises(mt.FormatError, match="cannot be called"):
        save(tmp_path / "out", name=name)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("entry", ["set_threads", "é", "class"])
def test_a_bad_entry_point_is_refused(tmp_path, entry):
    with pytest.raises(mt.FormatError, match="cannot be called"):
        mt.specialize({entry: (lambda x: x, SPEC)}).save(tmp_path)


def test_a_missing_linker_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(mt.BackendError, match=r"monotensor\[export\]"):
        save(tmp_path)


@pytest.mark.parametrize("near", [2, 17])
def test_sample_sizes_meet_the_guards(near):
    def fussy(a, b, c):
        return mt.concat([a, a]) + b, c.reshape(-1, 24), mt.ones(40)[: a.shape[0]] + a

    fast = mt.specialize(fussy, mt.Spec(("a",)), mt.Spec((mt.Dim("b", min=50),)), mt.Spec(("c",)))
    sizes = sample_sizes(fast._plan.source.entries[0], near)
    assert all(sizes.values())
    fast(*[np.zeros(sizes[name], "float32") for name in "abc"])
