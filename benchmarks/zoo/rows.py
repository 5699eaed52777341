"""Times the benchmarks' own rows twice: as they are written for monotensor, and imported from PyTorch's export."""

from benchmarks import interfaces, tables
from benchmarks.timing import Contender, race
from benchmarks.workloads import WORKLOADS

ALLOWED = 1.05


def compare(names: list[str], threads: int, rounds: int) -> None:
    """Both get static shapes, which is what the exports have."""
    tables.heading("Workload, µs", "Native", "As ONNX", "Over native", "Target")
    for name in names:
        workload = WORKLOADS[name]
        inputs, native = workload.inputs(), workload.specialized(threads, symbolic=False)
        both = {"native": Contender(native, inputs), "imported": Contender(interfaces.onnx(workload, threads), inputs)}
        timings = list(race(both, native(*inputs), rounds).values())
        ratio = timings[1].median / timings[0].median
        verdict = tables.verdict(f"{ALLOWED:g}×", ratio <= ALLOWED)
        tables.row(f"`{name}` {workload.title}", *map(tables.microseconds, timings), f"{ratio:.3f}×", verdict)
