"""Typical models on every target, called as that target's users would call them."""

import json
import os
import shutil
import sys
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import monotensor as mt
from monotensor.artifacts.deployment import Deployment
from monotensor.artifacts.linker import compile_options
from monotensor.artifacts.publish import publish_package
from monotensor.artifacts.zig import zig
from monotensor.codegen.target import CORTEX_M4, NAMED
from tests.artifacts import programs, zoo
from tests.artifacts.emulated import built, need_programs
from tests.artifacts.programs import imported, run
from tests.artifacts.test_c import BOTH
from tests.needs import need

SOURCES = Path(__file__).with_name("sources")
STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")
# Debian's triple, and the emulator with the least CPU that the target runs on.
BOARDS = {
    "aarch64-linux": ("aarch64-linux-gnu", "qemu-aarch64", "cortex-a53"),
    "armv7-linux": ("arm-linux-gnueabihf", "qemu-arm", "cortex-a9"),
    "riscv64-linux": ("riscv64-linux-gnu", "qemu-riscv64", "rv64"),
}
PLATFORMS = [name for name in NAMED if name not in ("x86_64-avx512", "x86_64-avx2", "x86_64-sse")]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return cache(lambda target: built(tmp_path_factory.mktemp(target), "zoo", Deployment(target), zoo.entries()))


def check(folder, *command, **options):
    (folder / "in").write_bytes(zoo.input_bytes())
    run(*command, folder / "in", folder / "out", **options)
    zoo.check_output((folder / "out").read_bytes())


def linked(package, static):
    return [f"-I{package}", *([package / "libzoo.a"] if static else [f"-L{package}", "-lzoo", f"-Wl,-rpath,{package}"])]


def cross_compiled(target, source, binary, *options):
    """Against Debian's glibc for that target. Gives the command that runs it, less the CPU."""
    triple, emulator, _ = BOARDS[target]
    need_programs(emulator)
    need(Path("/usr", triple, "lib/libc.so.6").exists(), f"needs glibc for {triple}, from a package libc6-*-cross")
    zig(None, "cc", "-target", f"{triple}.2.31", "-O1", "-s", *STRICT, *map(str, (source, *options, "-o", binary)))
    return emulator, "-L", f"/usr/{triple}", "-cpu"


@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
@pytest.mark.parametrize("compiler", ["gcc", "musl-gcc", "c++"])
def test_from_c_under_glibc_and_musl_and_from_cpp(package, tmp_path, compiler, static):
    need_programs(compiler)
    source = shutil.copy(SOURCES / "zoo.c", tmp_path / ("zoo.cpp" if compiler == "c++" else "zoo.c"))
    whole = ["-static"] * (static and compiler == "musl-gcc")
    run(compiler, *STRICT, *whole, source, *linked(package("x86_64-linux"), static), "-pthread", "-o", tmp_path / "zoo")
    check(tmp_path, tmp_path / "zoo")


@pytest.mark.parametrize("cpu", ["Haswell", "Nehalem"], ids=["without AVX-512", "without AVX"])
def test_on_older_x86(package, tmp_path, cpu):
    need_programs("gcc", "qemu-x86_64")
    run("gcc", SOURCES / "zoo.c", *linked(package("x86_64-linux"), False), "-pthread", "-o", tmp_path / "zoo")
    check(tmp_path, "qemu-x86_64", "-cpu", cpu, tmp_path / "zoo")


@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
@pytest.mark.parametrize("target", BOARDS)
def test_from_c_on_a_board(package, tmp_path, target, static):
    emulator = cross_compiled(target, SOURCES / "zoo.c", tmp_path / "zoo", *linked(package(target), static))
    check(tmp_path, *emulator, BOARDS[target][2], tmp_path / "zoo")


def test_from_javascript(package, tmp_path):
    need_programs("node")
    check(tmp_path, "node", SOURCES / "zoo.mjs", package("wasm32"))


def test_streams_from_python(package):
    module, frames = imported(package("x86_64-linux")), zoo.INPUTS["stream"]
    alone = [list(map(module.session().stream, stream)) for stream in frames]
    sessions = [module.session() for _ in frames]
    in_turns = [[x.stream(frame) for x, frame in zip(sessions, step, strict=True)] for step in frames.swapaxes(0, 1)]
    zoo.assert_close("stream", alone)
    np.testing.assert_array_equal(np.swapaxes(in_turns, 0, 1), alone)


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("wine"), reason="needs wine, from the package wine")
@pytest.mark.parametrize("library", ["zoo.lib", "libzoo.a"])
def test_from_c_under_wine(package, tmp_path, tmp_path_factory, library):
    folder = package("x86_64-windows")
    options = [SOURCES / "zoo.c", f"-I{folder}", folder / library, "-lntdll", "-o", tmp_path / "zoo.exe"]
    zig(None, "cc", "-target", "x86_64-windows-gnu", "-O1", "-s", *map(str, options))
    shutil.copy(folder / "zoo.dll", tmp_path)
    settings = {"WINEPREFIX": str(tmp_path_factory.getbasetemp() / "wine"), "WINEDEBUG": "-all"}
    check(tmp_path, "wine", tmp_path / "zoo.exe", env=os.environ | settings | {"WINEDLLOVERRIDES": "mscoree,mshtml="})


def test_two_static_libraries_in_one_program(saved, tmp_path):
    need_programs("gcc")
    (tmp_path / "both.c").write_text(BOTH)
    libraries = [part for x in (saved.classifier, saved.memory) for part in (f"-I{x}", x / f"lib{x.name}.a")]
    assert run("gcc", tmp_path / "both.c", *libraries, "-pthread", "-o", tmp_path / "both") == ""
    run(tmp_path / "both")


@pytest.mark.parametrize(
    ("target", "cpu", "fitting"),
    [("aarch64-linux", "cortex-a76", "cortex-a76"), ("armv7-linux", "cortex-a7", "cortex-a15")],
)
def test_a_library_for_one_chip_refuses_a_lesser_one(tmp_path, target, cpu, fitting):
    folder = built(tmp_path, "zoo", Deployment(target, cpu), lambda x: x * x + 1, mt.Spec((2,)))
    emulator = cross_compiled(target, folder / "example.c", tmp_path / "example", *linked(folder, False))
    assert "1.015625 1.0625" in run(*emulator, fitting, tmp_path / "example")
    assert f"build it for the target {target}" in run(*emulator, BOARDS[target][2], tmp_path / "example", status=1)


def _keyword_spotter(folder, target):
    package = built(folder, "kws", Deployment(target), *zoo.entries()["kws"])
    return package, json.loads((package / "manifest.json").read_text())["ledger"]


def test_the_keyword_spotter_is_small_on_aarch64(tmp_path):
    package, ledger = _keyword_spotter(tmp_path, "aarch64-linux")
    assert (package / "libkws.so").stat().st_size - ledger["flash"]["weights"] == ledger["flash"]["code"] < 64_000


def test_the_keyword_spotter_runs_on_bare_metal_within_its_ledger(tmp_path):
    need_programs("qemu-system-arm")
    package, ledger = _keyword_spotter(tmp_path, "cortex-m4")
    headers = ["-isystem", str(Path(pytest.importorskip("ziglang").__file__).with_name("lib") / "include"), "-Ikws"]
    options = [*compile_options(CORTEX_M4), "-mcpu=cortex-m4", "-ffreestanding", "-Os", "-Wall", "-Werror", *headers]
    zig(tmp_path, "clang", *options, "-c", str(SOURCES / "firmware.c"), "kws/example.c")
    link = ["ld.lld", "-T", str(SOURCES / "board.ld"), "firmware.o", "example.o", "kws/libkws.a"]
    zig(tmp_path, *link, "--oformat=binary", "-o", "firmware.bin")
    (tmp_path / "in").write_bytes(zoo.INPUTS["kws"].tobytes())
    board = ["-M", "mps2-an386", "-display", "none", "-monitor", "none", "-serial", "none", "-nic", "none"]
    run("qemu-system-arm", *board, "-semihosting", "-kernel", "firmware.bin", cwd=tmp_path)

    report = (tmp_path / "out").read_bytes()
    zoo.assert_close("kws", np.frombuffer(report[:-4], "float32"))
    assert 0 <= ledger["ram"]["stack"] - int.from_bytes(report[-4:], "little") < 512
    assert 0 < (tmp_path / "firmware.bin").stat().st_size - sum(ledger["flash"].values()) < 512  # its own code
    assert ledger["flash"]["code"] < 24_000 and not (package / "__init__.py").exists()


def test_saving_for_a_microcontroller_pads_no_weights_and_keeps_to_limits(tmp_path):
    fast = mt.specialize(mt.nn.Linear(32, 65, bias=False), mt.Spec((1, 32)))
    with pytest.raises(mt.BackendError, match=r"more than the limit of 8,000\n(.*\n)* +weights +8,320 bytes"):
        fast.save(tmp_path, target="cortex-m4", max_flash=8000)
    assert not any(tmp_path.iterdir())
    fast.save(tmp_path, target="cortex-m4", max_flash=12000, max_ram=4000)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_saving_for_a_microcontroller_leaves_filters_as_small_as_they_came(tmp_path):
    fast = mt.specialize(mt.nn.Conv2d(32, 32, 3, bias=False), mt.Spec((1, 32, 26, 26)))
    saved = json.loads((fast.save(tmp_path, target="cortex-m4") / "manifest.json").read_text())
    assert saved["weight_bytes"] == 32 * 32 * 9 * 4 < fast.metadata()["weight_bytes"]


def test_the_javascript_module_with_good_and_bad_arguments(package, tmp_path):
    need_programs("node")
    folder = programs.memory().save(tmp_path, "memory", "wasm32")
    run("node", SOURCES / "memory.mjs", folder, package("wasm32") / "zoo.wasm", programs.AWKWARD)


BUILD_ALL = """
import sys
import monotensor as mt
fast = mt.specialize(mt.nn.Sequential(mt.nn.Linear(5, 7), mt.nn.Softmax(-1)), mt.Spec(("n", 5)))
for target in sys.argv[1:]:
    fast.save(target, target=target)
"""


def test_builds_are_reproducible(tmp_path):
    """In another process and folder, with other hashes and an empty cache."""
    builds = []
    for seed in "12":
        (folder := tmp_path / f"folder{seed * int(seed)}").mkdir()
        settings = {"PYTHONHASHSEED": seed, "MONOTENSOR_CACHE": str(tmp_path / seed), "TMPDIR": str(folder)}
        run(sys.executable, "-c", BUILD_ALL, *PLATFORMS, cwd=folder, env=os.environ | settings)
        builds.append({str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()})
    assert (
        {"x86_64-windows/model/model.dll", "aarch64-macos/model/libmodel.dylib"} < builds[0].keys() == builds[1].keys()
    )
    assert [file for file in builds[0] if builds[0][file] != builds[1][file]] == []


@pytest.mark.parametrize(
    ("target", "tag", "library"),
    [
        ("aarch64-linux", "linux_aarch64", "libmodel.so"),
        pytest.param("armv7-linux", "linux_armv7l", "libmodel.so", marks=pytest.mark.full),
        pytest.param("riscv64-linux", "linux_riscv64", "libmodel.so", marks=pytest.mark.full),
        pytest.param("x86_64-windows", "win_amd64", "model.dll", marks=pytest.mark.full),
        pytest.param("aarch64-macos", "macosx_11_0_arm64", "libmodel.dylib", marks=pytest.mark.full),
    ],
)
def test_the_wheel_has_the_targets_tag_and_nothing_for_another(tmp_path, target, tag, library):
    for name, each in (("before", "x86_64-sse"), ("model", target), ("after", "wasm32")):
        (tmp_path / name).mkdir()
        publish_package(built(tmp_path / name, name, Deployment(each), lambda x: -x, mt.Spec((2,))), tmp_path / "out")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, tmp_path / "out")
    files = zipfile.ZipFile(tmp_path / f"model-0.1.0-py3-none-{tag}.whl").namelist()
    assert f"model/{library}" in files and not [x for x in files if x.endswith(".a") or not x.startswith("model")]
    with pytest.raises(ValueError, match=f"cannot be loaded.* on {target}"):
        imported(tmp_path / "out/model")
