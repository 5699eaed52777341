"""An artifact as a C library: its example, its refusals, its symbols, and older CPUs."""

import ctypes
import sys

import numpy as np
import pytest

from monotensor.codegen.target import AVX2, host_target, runs_here, variants
from monotensor.runtime.artifact import Artifact
from tests.artifacts.emulated import need_programs
from tests.artifacts.programs import compiled, example_input, imported, printed, run

needs_qemu = pytest.mark.usefixtures("_qemu")

BOTH = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "classifier.h"
#include "memory.h"
#define EXPECT(x) if (!(x)) { puts(#x); return 1; }

int main(void) {
    float x[3] = {10, 10, 10}, total[3], rows[3];
    int64_t calls, shape[2], key = 4;
    size_t bytes = memory_state_bytes();
    char *state = aligned_alloc(64, bytes + 64), *copy = aligned_alloc(64, bytes);
    char *workspace = malloc(memory_add_workspace_bytes(1) + memory_look_up_workspace_bytes(1) + 1);
    memset(state, 0xff, bytes);
    EXPECT(memory_reset(state + 16) == memory_BAD_BUFFER && memory_reset(NULL) == memory_BAD_BUFFER);
    EXPECT(memory_reset(state) == memory_OK);
    EXPECT(memory_add_run(state + 16, workspace, 1, x, total, &calls) == memory_BAD_BUFFER);
    EXPECT(memory_add_run(state, NULL, 1, x, total, &calls) == memory_BAD_BUFFER);
    EXPECT(memory_add_run(state, workspace + 1, 1, x, total, &calls) == memory_OK && calls == 1);
    memcpy(copy, state, bytes);
    EXPECT(memory_add_run(copy, workspace, 1, x, total, &calls) == memory_OK && calls == 2 && total[2] == 23);
    EXPECT(*memory_STATE_calls(state) == 1 && memory_STATE_total(copy)[memory_COUNT_total - 1] == 23);

    EXPECT(memory_add_workspace_bytes(-1) == 0);
    EXPECT(strstr(memory_status_message(memory_add_run(state, workspace, 10, x, total, &calls)), "rows <= 9"));
    EXPECT(strstr(memory_status_message(memory_look_up_output_shapes(8, shape)), "look_up needs a*/b\"c"));
    EXPECT(memory_look_up_output_shapes(7, shape) == memory_OK && shape[0] == 7 && shape[1] == 3);
    EXPECT(memory_look_up_output_shapes(7, NULL) == memory_OK);
    EXPECT(memory_look_up_run(NULL, workspace, 1, &key, rows) == memory_INDEX_OUT_OF_RANGE);
    EXPECT(!strcmp(memory_status_message(-7), "unknown status"));

    static float in[600 * 48], alone[600 * 5], shared[600 * 5];
    for (int i = 0; i < 600 * 48; i++) in[i] = i % 11;
    workspace = malloc(classifier_workspace_bytes(600));
    EXPECT(classifier_run(NULL, workspace, 600, in, alone) == classifier_OK);
    EXPECT(classifier_set_threads(0) == classifier_BAD_THREADS && classifier_set_threads(3) == classifier_OK);
    EXPECT(classifier_run(NULL, workspace, 600, in, shared) == classifier_OK && !memcmp(alone, shared, sizeof alone));
    return 0;
}
"""

UNLOADED = """
import _ctypes, ctypes, os, sys, time
library, threads = ctypes.CDLL(sys.argv[1]), lambda: len(os.listdir("/proc/self/task"))
size, memory = ctypes.c_int64(600), lambda: ctypes.create_string_buffer(1 << 20)
assert library.classifier_run(None, memory(), size, memory(), memory()) == 0 and threads() == 1
library.classifier_set_threads(2)
assert library.classifier_run(None, memory(), size, memory(), memory()) == 0 and threads() == 2
_ctypes.dlclose(library._handle)
time.sleep(0.05)
assert "libclassifier" in open("/proc/self/maps").read()
"""


@pytest.fixture
def _qemu():
    need_programs("qemu-x86_64")


@pytest.fixture(scope="module")
def example(saved, tmp_path_factory):
    return compiled(saved.classifier / "example.c", tmp_path_factory.mktemp("c") / "example", saved.classifier)


def _check_example(saved, text):
    np.testing.assert_allclose(printed(text)[0], saved.fast(example_input(2, 48)).ravel()[:8], atol=1e-5)


def test_the_example_matches_python(saved, example):
    _check_example(saved, run(example))


def test_the_example_calls_every_entry_point_whatever_its_names(saved, tmp_path):
    total, calls, rows = printed(run(compiled(saved.memory / "example.c", tmp_path / "example", saved.memory)))
    np.testing.assert_array_equal(total, imported(saved.memory).add(example_input(2, 3))[0])
    assert calls == 1 and rows.tolist() == [0, 1, 2] * 2


def test_two_libraries_in_one_program_with_good_and_bad_arguments(saved, tmp_path):
    (tmp_path / "both.c").write_text(BOTH)
    run(compiled(tmp_path / "both.c", tmp_path / "both", saved.classifier, saved.memory))


def test_threads_start_only_when_asked_for_and_survive_dlclose(saved):
    run(sys.executable, "-c", UNLOADED, saved.classifier / "libclassifier.so")


def test_the_library_needs_only_threads(saved):
    need_programs("nm")
    needed = run("nm", "-Duj", saved.classifier / "libclassifier.so").split()
    assert {name for name in needed if not name.startswith("pthread_")} == {"getpid", "sched_yield"}


def test_the_library_chooses_as_the_compiler_does(saved):
    assert Artifact(saved.classifier, "classifier").variants == [
        target.name for target in variants("x86_64-linux") if runs_here(target)
    ]
    assert ctypes.CDLL(str(saved.classifier / "libclassifier.so")).classifier_state_bytes() == 0


@needs_qemu
@pytest.mark.parametrize("cpu", ["Nehalem", "SandyBridge", "Haswell", "Haswell,-xsave", "Haswell,-fma"])
def test_the_portable_library_runs_on_older_cpus(saved, example, cpu):
    _check_example(saved, run("qemu-x86_64", "-cpu", cpu, example))


@needs_qemu
@pytest.mark.parametrize("cpu", ["core2duo", "Opteron_G1"])
def test_a_cpu_that_is_too_old_gets_a_message(example, cpu):
    assert "this CPU lacks instructions that classifier needs" in run("qemu-x86_64", "-cpu", cpu, example, status=1)


@needs_qemu
@pytest.mark.skipif(not runs_here(AVX2), reason="on this CPU, native code suits a Nehalem too")
@pytest.mark.parametrize("target", ["native", "x86_64-avx2"])
def test_a_narrow_target_runs_here_and_refuses_an_older_cpu(saved, tmp_path, target):
    package = saved.fast.save(tmp_path, "classifier", target)
    example = compiled(package / "example.c", tmp_path / "example", package)
    _check_example(saved, run(example))
    assert "build it for the target x86_64-linux" in run("qemu-x86_64", "-cpu", "Nehalem", example, status=1)
    if target == "native":
        assert set(host_target().needs) <= set(imported(package)._program.manifest["variants"]["native"])
    else:
        refusal = run(
            "qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", "import classifier", cwd=tmp_path, status=1
        )
        assert "BackendError: this CPU lacks" in refusal
