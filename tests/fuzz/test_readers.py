"""Damaged input gives a clear error, within caps on memory and time."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

QUICK = ["graphs", "checkpoints", "manifests", "commands"]


@pytest.mark.parametrize(
    ("readers", "cases"), [(QUICK, 60), pytest.param([*QUICK, "operators"], 600, marks=pytest.mark.full)]
)
def test_damaged_input_is_read_or_refused(readers, cases):
    command = [sys.executable, "-m", "tests.fuzz", *readers, f"--cases={cases}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"^[1-9]\d* read, [1-9]\d* refused, \d+ long, 0 faults", done.stdout, re.MULTILINE)) == len(
        readers
    )
