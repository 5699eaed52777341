"""Tuning a CPU program. The clock is replaced, so that the choice is known."""

import numpy as np
import pytest
from typer.testing import CliRunner

import monotensor as mt
from monotensor import cli, nn
from monotensor.backends.ndarray import native, tuning
from monotensor.codegen.target import host_target
from tests.draws import normal

CANDIDATES = tuning._candidates(host_target())


@pytest.fixture
def favour(monkeypatch, tmp_path):
    """Make one program seem twice as quick as the others: 0 is the rule's. Gives a list of the programs timed."""
    monkeypatch.setenv("MONOTENSOR_CACHE", str(tmp_path / "cache"))

    def install(number):
        timed, real = [], native.Loaded.times

        def times(program, launches):
            assert real(program, launches).sum() > 0
            timed.extend([] if any(program is x for x in timed) else [program])
            return np.full(launches, 1 if timed[number:] and timed[number] is program else 2)

        monkeypatch.setattr(native.Loaded, "times", times)
        return timed

    return install


@pytest.mark.parametrize("number", [pytest.param(n, marks=() if n == 3 else pytest.mark.full) for n in range(6)])
def test_the_quickest_tiling_is_kept_and_cached(favour, number):
    layer, total, x = nn.Linear(33, 70), mt.State(np.zeros((61, 70), "float32")), normal(61, 33)

    def add(x):
        total.value += layer(x)
        return total.value

    timed = favour(number)
    programs = [mt.specialize(add, x, backend=mt.NdArray(tune=True)) for _ in range(2)]
    assert len(timed) == len(CANDIDATES) + 1
    for program in programs:
        kernels = program.explain("kernels")
        assert str(CANDIDATES[number - 1]) in kernels if number else "Tiling" not in kernels
        np.testing.assert_allclose(program(x), layer(mt.tensor(x)).numpy(), atol=1e-5)


def test_products_of_run_time_sizes_keep_the_rule(favour):
    timed = favour(1)
    program = mt.specialize(nn.Linear(3, 4), mt.Spec(("batch", 3)), backend=mt.NdArray(tune=True))
    assert not timed and "Tiling" not in program.explain("kernels")


def test_what_random_inputs_cannot_run_keeps_the_rule(favour):
    layer, x, timed = nn.Linear(3, 4), normal(5, 3), favour(1)

    def row_of_year(x, year):
        return layer(x)[year - 2000]

    def until_year(x, year):
        return mt.while_loop(lambda c: c[0] < 2003, lambda c: (c[0] + 1, c[1].sin()), (year, layer(x)))[1]

    for function in (row_of_year, until_year):
        program = mt.specialize(function, x, np.array(2001), backend=mt.NdArray(tune=True))
        assert not timed and "Tiling" not in program.explain("kernels")
        np.testing.assert_allclose(program(x, np.array(2001)), function(mt.tensor(x), mt.tensor(2001)), atol=1e-5)


def test_the_command_tunes_only_what_runs_here(favour, tmp_path):
    (model := tmp_path / "tunable.py").write_text("def square(x):\n    return x @ x\n")
    command = ["specialize", f"{model}:square", "--input", "x:float32:9,9", "--tune", "-o", str(tmp_path)]
    timed = favour(1)
    refused = CliRunner().invoke(cli.app, [*command, "--target", "cortex-m4"])
    assert refused.exit_code and "cannot run code for cortex-m4" in refused.output
    built = CliRunner().invoke(cli.app, [*command, "--target", "native"])
    assert not built.exit_code and "checked" in built.output and timed, built.output
