"""`monotensor bench`: times the entry points of artifacts, as their users would call them."""

import importlib.util
import json
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from monotensor.artifacts.deployment import default_target
from monotensor.artifacts.javascript import array_class
from monotensor.cli.report import UsageError
from monotensor.runtime.signature import Array, Signature, dtype_named
from monotensor.runtime.trees import put_together
from monotensor.tensors.symbolic import Dim

_FEWEST_CALLS = 5
_MOST_CALLS = 1_000_000


def _sizes(manifest: dict[str, Any], number: int, chosen: dict[str, int]) -> dict[str, int]:
    """Those that were chosen; for the others, the small ones of the artifact's example."""
    signature = manifest["entries"][number]
    sample = manifest["samples"][number]["sizes"] if "samples" in manifest else {}
    return {name: chosen.get(name, sample.get(name, 1)) for name in signature["sizes"]}


def _shapes(signature: Signature, sizes: dict[str, int]) -> list[list[int]]:
    return [[size if isinstance(size, int) else sizes[size] for size in info["shape"]] for info in signature["inputs"]]


def _filled(shape: list[int], dtype: str) -> Array:
    """Integers are 0, which is in range as an index, and masks are true."""
    if "float" in dtype:
        return np.asarray(np.random.default_rng(0).random(shape), dtype_named(dtype))
    return np.full(shape, dtype == "bool", dtype)


def _imported(package: Path) -> Any:
    """With its own copy of the runtime, under a name that nothing else has. It leaves no bytecode behind."""
    name = f"_monotensor_bench_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, package.absolute() / "__init__.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        spec.loader.exec_module(module)
    finally:
        sys.dont_write_bytecode = before
    return module


def _time_python(module: Any, signature: Signature, sizes: dict[str, int], seconds: float) -> list[float]:
    dtypes = [info["dtype"] for info in signature["inputs"]]
    arrays = map(_filled, _shapes(signature, sizes), dtypes)
    call = partial(
        getattr(module, signature["name"]), *[put_together(x, arrays) for x in signature["parameters"].values()]
    )
    module.reset()
    call()
    module.reset()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _FEWEST_CALLS or (time.perf_counter() < end and len(times) < _MOST_CALLS):
        start = time.perf_counter()
        try:
            call()
            times.append(time.perf_counter() - start)
        except IndexError:  # a cache has filled up
            module.reset()
    return times


def _time_javascript(module: Path, signature: Signature, sizes: dict[str, int], seconds: float) -> list[float]:
    leaves = (
        {
            "array": array_class(info["dtype"]),
            "shape": shape,
            "length": math.prod(shape),
            "fill": info["dtype"] == "bool",
        }
        for shape, info in zip(_shapes(signature, sizes), signature["inputs"], strict=True)
    )

    def described(tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree and next(leaves)
        ((kind, children),) = tree.items()
        keys = [key for key, _ in children] if kind == "dict" else None
        return {"items": [described(child) for _, child in children], "keys": keys}

    request = {
        "address": module.absolute().as_uri(),
        "entry": signature["name"],
        "given": described({"list": signature["parameters"].items()}),
        "seconds": seconds,
        "fewest": _FEWEST_CALLS,
        "most": _MOST_CALLS,
    }
    command = ["node", str(Path(__file__).with_suffix(".mjs")), json.dumps(request)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UsageError(done.stderr.strip())
    return list(json.loads(done.stdout))


def _why_not_here(manifest: dict[str, Any]) -> str | None:
    platform = manifest.get("platform", "x86_64-linux" if "variants" in manifest else default_target())
    if platform == "wasm32":
        return None if shutil.which("node") else "it needs node, which is not installed"
    return None if platform == default_target() else f"it is for {platform}, and an emulator's time would say nothing"


def _duration(seconds: float) -> str:
    unit, scale = next((pair for pair in (("s", 1), ("ms", 1e3)) if seconds * pair[1] >= 1), ("µs", 1e6))
    return f"{seconds * scale:.3g} {unit}" if seconds * scale < 999.5 else f"{seconds * scale:.0f} {unit}"


def _bench(
    package: Path, manifest: dict[str, Any], chosen: dict[str, int], threads: int | None, seconds: float
) -> Iterator[str]:
    """A line for each entry point."""
    try:
        if manifest.get("platform") == "wasm32":
            timer = partial(_time_javascript, package / f"{manifest['name']}.js")
        else:
            module = _imported(package)
            if threads is not None and hasattr(module, "set_threads"):
                module.set_threads(threads)
            timer = partial(_time_python, module)
        for number, signature in enumerate(manifest["entries"]):
            sizes = _sizes(manifest, number, chosen)
            times = timer(signature, sizes, seconds)
            least, median, slow = map(_duration, np.quantile(times, [0, 0.5, 0.99]))
            shown = ", ".join(f"{name}={size}" for name, size in sizes.items())
            spread = f"least {least}, 99th percentile {slow}, {len(times):,} calls"
            yield f"{package}: {signature['name']}({shown}) takes {median} ({spread})"
    except Exception as error:
        if not hasattr(error, "location"):  # the package's errors are copies of ours, so no class tells them
            raise
        raise UsageError(f"{package}: {getattr(error, 'message', error)}") from None


def bench_artifacts(
    found: dict[Path, Any], sizes: dict[str, int | Dim], threads: int | None, seconds: float
) -> Iterator[str]:
    known = dict.fromkeys(name for each in found.values() for entry in each["entries"] for name in entry["sizes"])
    if unknown := [name for name in sizes if name not in known]:
        raise UsageError(f"no input has a size called {', '.join(unknown)}; the sizes are ({', '.join(known)})")
    chosen = {name: size for name, size in sizes.items() if isinstance(size, int)}
    if len(chosen) < len(sizes):
        raise UsageError("here --size takes one number, as in batch=32")
    reasons = {package: _why_not_here(manifest) for package, manifest in found.items()}
    if all(reasons.values()):
        raise UsageError("\n".join(f"{package} cannot be timed here: {why}" for package, why in reasons.items()))
    for package, why in reasons.items():
        yield from (
            [f"{package} is not timed: {why}"] if why else _bench(package, found[package], chosen, threads, seconds)
        )
