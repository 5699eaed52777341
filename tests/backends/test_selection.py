"""How a backend is found: by task, variable, config file and entry point."""

import asyncio
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import monotensor as mt
from monotensor import cli
from monotensor.tensors.registry import LIBRARIES, class_named


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with a pyproject.toml, two levels above the working folder."""
    (tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / "a" / "pyproject.toml").write_text("somebody else's [broken file")
    monkeypatch.chdir(tmp_path / "a" / "b")
    monkeypatch.delenv("MONOTENSOR_BACKEND", raising=False)
    mt.set_backend(None)
    yield tmp_path
    mt.set_backend(None)
    class_named.cache_clear()


@pytest.fixture
def plugins(project, monkeypatch):
    (project / "plugin-1.dist-info").mkdir()
    (project / "plugin-1.dist-info" / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (project / "plugin-1.dist-info" / "entry_points.txt").write_text(
        "[monotensor.backends]\nCounting = tests.backends.test_contract:Counting\n"
        "broken = no_such_module:Backend\nodd = math:pi\nndarray = math:pi\n"
    )
    monkeypatch.syspath_prepend(project)


def test_the_order_of_the_settings(project, plugins, monkeypatch):
    (project / "pyproject.toml").write_bytes(b'\xef\xbb\xbf[tool.monotensor]\r\nbackend = "COUNTING"\r\n')
    assert mt.get_backend().name == (mt.ones(1, backend="cpu") + mt.ones(1)).backend.name == "counting"
    monkeypatch.setenv("MONOTENSOR_BACKEND", "numpy")
    assert mt.get_backend().name == "ndarray"
    mt.set_backend(pinned := mt.NdArray(threads=1))
    with mt.use_backend("counting"):
        assert mt.get_backend().name == "counting"
    assert mt.get_backend() is pinned


@pytest.mark.parametrize("text", ["[tool.monotensor]\nbackend = 3", "[tool.monotensor\n", "[tool]\nmonotensor = 1"])
def test_a_wrong_config_file_is_named(project, text):
    (project / "pyproject.toml").write_text(text)
    with pytest.raises(mt.FormatError, match=r"pyproject\.toml"):
        mt.ones(1)


def test_a_name_is_resolved_at_first_use(project):
    mt.set_backend("tpu")
    with pytest.raises(mt.BackendError, match="no backend called 'tpu'; choose from ndarray, wgpu, torch"):
        mt.ones(1)


def test_each_task_has_its_own_default():
    async def task(backend):
        with mt.use_backend(backend):
            await asyncio.sleep(0)
            return mt.ones(1).backend

    async def both():
        return await asyncio.gather(*map(task, backends))

    backends = [mt.NdArray(), mt.NdArray()]
    assert asyncio.run(both()) == backends


def test_a_broken_plugin_harms_only_itself(plugins):
    assert {"ndarray", "counting", "broken", "odd"} & {*mt.available_backends()} == {"ndarray", "counting"}
    with pytest.raises(mt.BackendError, match="no_such_module"):
        mt.get_backend("broken")
    with pytest.raises(mt.BackendError, match="not a subclass of Backend"):
        mt.get_backend("odd")


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_missing_library_gives_the_install_command(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    assert not class_named(name).is_available()
    with pytest.raises(mt.BackendError, match=rf"pip install 'monotensor\[{name}\]'"):
        class_named(name)()


def test_the_command_lists_every_backend(plugins, monkeypatch):
    monkeypatch.setenv("MONOTENSOR_BACKEND", "CPU")
    lines = {line.split()[0]: line for line in CliRunner().invoke(cli.app, ["backends"]).output.splitlines()}
    assert lines["ndarray"].split()[1:3] == ["(default)", "available"] and "no_such_module" in lines["broken"]
    found = json.loads(CliRunner().invoke(cli.app, ["backends", "--json"]).output)
    assert [name for name in found if found[name]["available"]] == mt.available_backends()


def test_importing_loads_no_extra():
    extras = {*LIBRARIES, "array_api_compat", "numba", "onnx", "wgpu", "importlib.metadata"}
    code = f"import sys, monotensor; monotensor.ones(1); print(sorted({extras} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_a_default_that_is_no_backend_is_named():
    with mt.use_backend(3), pytest.raises(mt.BackendError, match="3 is not a backend"):
        mt.ones(2)
