"""Runs rows at one thread count, and prints their tables."""

import statistics
from dataclasses import dataclass
from importlib.metadata import version

from benchmarks import tables
from benchmarks.draws import draw
from benchmarks.interfaces import INTERFACES
from benchmarks.machine import Machine
from benchmarks.overheads import OVERHEADS
from benchmarks.peers import PEERS
from benchmarks.timing import Contender, Settings, race
from benchmarks.workloads import WORKLOADS, Workload

AHEAD, NEAR_THE_LIMIT, BEHIND = 1.5, 0.85, 0.95  # a draw must reach either of the first two, and never be behind


@dataclass(frozen=True)
class Outcome:
    """Of the slowest interface that was timed."""

    title: str
    ratio: float
    share: float

    @property
    def is_enough(self) -> bool:
        return self.ratio >= AHEAD or (self.share >= NEAR_THE_LIMIT and self.ratio >= BEHIND)


def compare(names: list[str], settings: Settings) -> list[Outcome]:
    """A name is that of a workload or an overhead, or the seed of a draw."""
    machine, outcomes = Machine(settings.threads), []
    versions = ", ".join(f"{package} {version(package)}" for package in ("monotensor", *settings.peers))
    print(f"\n## {settings.threads} thread{'s' * (settings.threads > 1)}\n")
    print(
        f"{machine.cpu}: FMA peak {machine.peak / 1e9:.0f} GFLOP/s, {machine.bandwidth() / 1e9:.0f} GB/s from memory."
    )
    print(f"{versions}.")
    print(f"Times are medians of {settings.rounds} interleaved rounds, ± half the interquartile range.")

    if workloads := [name for name in names if name not in OVERHEADS]:
        print("The ratio is the best peer's time over ours. The limit is the longer of the matrix products at the FMA")
        print("peak, and one read of as many bytes as the weights, inputs and result hold, from wherever they fit.")
        titles = [*[f"Ours, {name}" for name in settings.interfaces], *[PEERS[peer].title for peer in settings.peers]]
        tables.heading("Workload, µs", *titles, "Ratio", "Target", "Limit", "Share of limit")
        outcomes = [outcome for name in workloads if (outcome := _workload(name, settings, machine))]
        if ratios := [outcome.ratio for outcome in outcomes]:
            print(f"\nRatios: geometric mean {statistics.geometric_mean(ratios):.2f}×, lowest {min(ratios):.2f}×.")
            enough = sum(outcome.is_enough for outcome in outcomes)
            print(f"{enough} of {len(outcomes)} reach {AHEAD}× or {NEAR_THE_LIMIT:.0%} of the limit.")

    if overheads := [name for name in names if name in OVERHEADS]:
        tables.heading("Overhead, µs", "Measured", "Baseline", "Comparison", "Target")
        for name in overheads:
            for title, *cells in OVERHEADS[name](settings):
                tables.row(f"`{name}` {title}", *cells)
    return outcomes


def _workload(name: str, settings: Settings, machine: Machine) -> Outcome | None:
    """Print one row, and return its outcome if a peer ran."""
    workload: Workload = WORKLOADS[name] if name in WORKLOADS else draw(int(name))
    model, inputs, expected = workload.model(), workload.inputs(), workload.expected()
    contenders = {way: Contender(INTERFACES[way](workload, settings.threads), inputs) for way in settings.interfaces}
    for peer in settings.peers:
        if contender := PEERS[peer].prepare(model, inputs, settings.threads):
            contenders[peer] = contender
    timings = race(contenders, expected, settings.rounds)

    ours = max(timings[way].median for way in settings.interfaces)
    best = min((timing.median for peer, timing in timings.items() if peer in PEERS), default=None)
    traffic = workload.traffic(expected)
    limit, bound = max((workload.flops() / machine.peak, "FMA"), (traffic / machine.bandwidth(traffic, 3), "read"))
    outcome = None if best is None else Outcome(workload.title, best / ours, limit / ours)
    if outcome is None:
        verdict = ""
    elif name in WORKLOADS:
        verdict = tables.verdict(f"{workload.target:g}×", outcome.ratio >= workload.target)
    else:
        verdict = tables.verdict("", outcome.is_enough)
    tables.row(
        f"`{name}` {workload.title}",
        *[tables.microseconds(timings[x]) if x in timings else "" for x in (*settings.interfaces, *settings.peers)],
        "" if outcome is None else f"{outcome.ratio:.2f}×",
        verdict,
        f"{tables.number(1e6 * limit)} {bound}",
        f"{limit / ours:.0%}",
    )
    return outcome
