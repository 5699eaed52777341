"""Picks a product's tile by trying several on the device. The answer is cached for each adapter."""

import json
import time
from dataclasses import replace

import numpy as np

from monotensor.backends.ndarray.cache import cached
from monotensor.backends.wgpu.build import load
from monotensor.codegen.kernels.formula import Element, Result, walk
from monotensor.codegen.kernels.kinds import Product
from monotensor.codegen.kernels.views import coordinates, extents
from monotensor.codegen.plan import EntryPlan, Plan
from monotensor.codegen.source import Source
from monotensor.codegen.steps import Launch, Place, Storage
from monotensor.codegen.wgsl.target import GpuTarget
from monotensor.runtime.errors import BackendError
from monotensor.runtime.gpu.arrays import DeviceArray
from monotensor.runtime.gpu.device import Device
from monotensor.runtime.gpu.tiling import Tile, Way
from monotensor.tensors.graph import INPUT, Graph, Node
from monotensor.tensors.layout import flatten
from monotensor.tensors.symbolic import bounds

_ROUNDS = 3
_ENOUGH_SECONDS = 0.005  # of repeats in one submit, beside which the submit's own time does not show
_MOST_REPEATS = 64


def tuned(device: Device, target: GpuTarget, kernel: Product, ways: list[Way]) -> Way:
    axes = (*kernel.axes, kernel.row, kernel.column)
    bare = {"value": Result(kernel.left.dtype), "store": flatten(coordinates(axes), extents(axes))}
    kernel = replace(kernel, buffers=(kernel.left.dtype, *kernel.buffers[1:]), **bare)  # type: ignore[arg-type]
    key = f"tuned {sorted(device.info.items())} {target!r} {kernel.buffers} {ways}\n{kernel.key}"
    tile, splits = json.loads(cached(key, lambda: json.dumps(_quickest(device, target, kernel, ways)).encode())[0])
    return tile and Tile(*tile), splits


def _alone(device: Device, kernel: Product) -> Plan:
    """A program of just this kernel. Each buffer is as long as its offsets can reach."""
    lengths = [1] * len(kernel.buffers)
    for x in (x for x in walk(kernel.left, kernel.right) if isinstance(x, Element)):
        reach = min(bounds(x.offset)[1] + 1, device.largest // max(x.dtype.itemsize, 4))
        lengths[x.buffer] = max(lengths[x.buffer], reach)
    lengths[0] = bounds(kernel.store)[1] + 1
    result, *inputs = (Node(INPUT, (), {}, (n,), dtype) for n, dtype in zip(lengths, kernel.buffers, strict=True))
    places = (Place(Storage("outputs", 0)), *[Place(Storage("inputs", number)) for number in range(len(inputs))])
    source, launch = Source.of(Graph(tuple(inputs), (result,))), Launch(kernel, places, result, (), "it is being tuned")
    return Plan(
        source, (EntryPlan(source.entries[0], tuple(inputs), (result,), (launch,), (), {}, 0),), {}, {}, 0, 0, 0
    )


def _quickest(device: Device, target: GpuTarget, kernel: Product, ways: list[Way]) -> Way:
    """The operands are small integers, so every order of adding gives the same bits as the plain reduction does."""
    plan, rng = _alone(device, kernel), np.random.default_rng(0)
    inputs = [
        DeviceArray.of(device, rng.integers(-2, 3, x.shape, np.int8).astype(x.dtype)) for x in plan.entries[0].inputs
    ]

    def attempt(way: Way) -> tuple[np.ndarray, float]:
        lane = load(device, plan, target, lambda *_: way)[0].lane({})
        (result,) = lane.run(0, [], inputs, stay=False)
        recording, buffers = lane.prepare(0, [], inputs)
        (commands,) = recording.bound(buffers)
        assert isinstance(commands, list)

        def seconds(repeats: int) -> float:
            start = time.perf_counter()
            device.submit(commands * repeats)
            device.wait()
            return (time.perf_counter() - start) / repeats

        repeats = min(int(_ENOUGH_SECONDS / seconds(1)) * 4 + 1, _MOST_REPEATS)
        return result, min(seconds(repeats) for _ in range(_ROUNDS))

    right, times = attempt((None, 1))[0], {}
    for way in ways:
        result, spent = attempt(way)
        if np.array_equal(result, right):
            times[way] = spent
    if not times:
        raise BackendError(f"{device.name} gave a wrong product with every tile; its driver cannot be relied on")
    return min(times, key=times.__getitem__)
