"""Starts MPI jobs of two processes, which talk only through socket pairs and shared memory."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.needs import need

ROOT = Path(__file__).parents[1]
_PATIENCE = 240  # seconds, after which the launcher ends a job that hangs


def mpiexec(*arguments, cwd=ROOT):
    """Run Python in both, with MPICH's launcher for one machine."""
    launcher = Path(sys.executable).with_name("mpiexec.gforker")
    need(launcher.exists(), "needs the extra `mpi`")
    local = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm", "MPIEXEC_TIMEOUT": str(_PATIENCE)}
    command, began = [launcher, "-n", "2", sys.executable, *arguments], time.monotonic()
    done = subprocess.run(command, cwd=cwd, env=os.environ | local, capture_output=True, text=True)
    assert time.monotonic() - began < _PATIENCE, f"the job hung\n{done.stderr}"
    return done
