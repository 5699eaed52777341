"""How many threads a program may use."""

import math
import os

from .errors import BackendError

MOST_THREADS = 256


def check_threads(threads: object, source: str = "threads") -> int:
    if not (str(threads).isdecimal() and len(str(threads)) < 20) or not 1 <= int(str(threads)) <= MOST_THREADS:
        raise BackendError(f"{source} must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
    return int(str(threads))


def _words(*path: str) -> list[str]:
    try:
        with open(os.path.join(*path)) as file:
            return file.read().split()
    except OSError:
        return []


def cpu_quota(root: str = "/") -> float:
    """The CPUs' worth of time that the process's control group and its ancestors allow, under cgroup v1 or v2."""
    quota = math.inf
    for entry in _words(root, "proc/self/cgroup"):
        controllers, _, group = entry.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        levels = list(filter(None, group.split("/")))
        for depth in range(len(levels) + 1):
            folder = (root, "sys/fs/cgroup", controllers, *levels[:depth])
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            match [word for name in names for word in _words(*folder, name)]:
                case [allowed, period] if allowed.isdecimal():
                    quota = min(quota, int(allowed) / int(period))
    return quota


def default_threads(root: str = "/") -> int:
    """`MONOTENSOR_THREADS`, or else the CPUs that the process's affinity and quota allow."""
    if asked := os.environ.get("MONOTENSOR_THREADS"):
        return check_threads(asked, "MONOTENSOR_THREADS")
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cpus, cpu_quota(root), MOST_THREADS)))
