"""Runs rows at one thread count, and prints their tables."""

import statistics
from importlib.metadata import version

from benchmarks import tables
from benchmarks.machine import Machine
from benchmarks.overheads import OVERHEADS
from benchmarks.peers import PEERS
from benchmarks.timing import Contender, Settings, race
from benchmarks.workloads import WORKLOADS, Workload

OURS = "monotensor"


def compare(names: list[str], settings: Settings) -> None:
    machine = Machine(settings.threads)
    versions = ", ".join(f"{package} {version(package)}" for package in (OURS, *settings.peers))
    print(f"\n## {settings.threads} thread{'s' * (settings.threads > 1)}\n")
    print(
        f"{machine.cpu}: FMA peak {machine.peak / 1e9:.0f} GFLOP/s, {machine.bandwidth() / 1e9:.0f} GB/s from memory."
    )
    print(f"{versions}.")
    print(f"Times are medians of {settings.rounds} interleaved rounds, ± half the interquartile range.")

    if workloads := {name: WORKLOADS[name] for name in names if name in WORKLOADS}:
        print("The ratio is the best peer's time over ours. The limit is the longer of the matrix products at the FMA")
        print("peak, and one read of as many bytes as the weights, inputs and result hold, from wherever they fit.")
        titles = [PEERS[peer].title for peer in settings.peers]
        tables.heading("Workload, µs", OURS, *titles, "Ratio", "Target", "Limit", "Share of limit")
        ratios = [_workload(name, workload, settings, machine) for name, workload in workloads.items()]
        if known := [ratio for ratio in ratios if ratio is not None]:
            print(f"\nRatios: geometric mean {statistics.geometric_mean(known):.2f}×, lowest {min(known):.2f}×.")

    if overheads := [name for name in names if name in OVERHEADS]:
        tables.heading("Overhead, µs", "Measured", "Baseline", "Comparison", "Target")
        for name in overheads:
            for title, *cells in OVERHEADS[name](settings):
                tables.row(f"`{name}` {title}", *cells)


def _workload(name: str, workload: Workload, settings: Settings, machine: Machine) -> float | None:
    """Print one row, and return its ratio if a peer ran."""
    model, inputs, expected = workload.model(), workload.inputs(), workload.expected()
    contenders = {OURS: Contender(workload.specialized(settings.threads, workload.symbolic), inputs)}
    for peer in settings.peers:
        if contender := PEERS[peer].prepare(model, inputs, settings.threads):
            contenders[peer] = contender
    timings = race(contenders, expected, settings.rounds)

    ours = timings[OURS].median
    ratio = min((timing.median / ours for peer, timing in timings.items() if peer != OURS), default=None)
    traffic = workload.traffic(expected)
    limit, bound = max((workload.flops() / machine.peak, "FMA"), (traffic / machine.bandwidth(traffic), "read"))
    tables.row(
        f"`{name}` {workload.title}",
        *[tables.microseconds(timings[peer]) if peer in timings else "" for peer in (OURS, *settings.peers)],
        "" if ratio is None else f"{ratio:.2f}×",
        "" if ratio is None else tables.verdict(f"{workload.target:g}×", ratio >= workload.target),
        f"{tables.number(1e6 * limit)} {bound}",
        f"{limit / ours:.0%}",
    )
    return ratio
