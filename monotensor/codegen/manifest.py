"""Describes a planned program for the runtime."""

from monotensor.codegen.plan import EntryPlan, Plan
from monotensor.codegen.source import EntryPoint
from monotensor.runtime.abi import FORMAT_VERSION
from monotensor.runtime.signature import ArrayInfo, Manifest, Signature, StateInfo
from monotensor.runtime.trees import put_together, take_apart
from monotensor.tensors.graph import Node
from monotensor.tensors.guards import Guard
from monotensor.tensors.symbolic import Condition


def all_guards(entry: EntryPoint) -> list[Guard]:
    """The bounds of the sizes, which everything else takes for granted, and then the entry point's own guards."""
    bounds = [(Condition(size.low, "<=", size), Condition(size, "<=", size.high)) for size in entry.sizes]
    return [Guard(condition, "its bounds") for pair in bounds for condition in pair] + list(entry.guards)


def _info(name: str, node: Node) -> ArrayInfo:
    return {"name": name, "dtype": node.dtype.name, "shape": [n if isinstance(n, int) else str(n) for n in node.shape]}


def _signature(plan: EntryPlan) -> Signature:
    entry = plan.entry
    results: list[tuple[str, Node]] = []
    take_apart(put_together(entry.returns, iter(plan.outputs)), "result", results)
    return {
        "name": entry.name,
        "parameters": entry.parameters,
        "returns": entry.returns,
        "sizes": [size.name for size in entry.sizes],
        "guards": [str(guard) for guard in all_guards(entry)],
        "inputs": [_info(name, node) for name, node in zip(entry.inputs, plan.inputs, strict=True)],
        "outputs": [_info(name, node) for name, node in results],
        "stateful": bool(entry.reads or entry.writes),
    }


def manifest(plan: Plan) -> Manifest:
    state: list[StateInfo] = [
        {"name": name, "dtype": array.dtype.name, "shape": list(array.shape), "offset": plan.state[name]}
        for name, array in plan.source.state.items()
    ]
    return {
        "format": FORMAT_VERSION,
        "precision": None if plan.source.reduced is None else plan.source.reduced.precision,
        "entries": [_signature(entry) for entry in plan.entries],
        "state": state,
        "state_bytes": plan.state_bytes,
        "weight_bytes": plan.weight_bytes,
        "initial_offset": plan.initial_offset,
        "initial_bytes": plan.initial_bytes,
    }
