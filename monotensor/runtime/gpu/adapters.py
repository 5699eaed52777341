"""Finds the adapter to run on."""

import os
from typing import Any, TypeAlias

from ..errors import BackendError

AdapterLike: TypeAlias = str | int | None

# For each type of adapter, best first: its name in words, and a guess at how many workgroups it runs at once.
KINDS = {
    "DiscreteGPU": ("discrete GPU", 128),
    "IntegratedGPU": ("integrated GPU", 16),
    "VirtualGPU": ("virtual GPU", 32),
    "Unknown": ("GPU", 32),
    "CPU": ("software", 16),
}


def native() -> Any:
    """wgpu's own implementation, which takes a while to import."""
    try:
        from wgpu.backends import wgpu_native
    except ImportError as error:
        raise BackendError(f'running on a GPU needs wgpu ({error}); pip install "monotensor[wgpu]"') from None
    return wgpu_native


def kind_of(adapter: Any) -> str:
    return str(adapter.info["adapter_type"]) if adapter.info["adapter_type"] in KINDS else "Unknown"


def describe(adapter: Any) -> str:
    return f"{adapter.info['device']} ({KINDS[kind_of(adapter)][0]}, {adapter.info['backend_type']})"


def adapters() -> list[Any]:
    """Those that can run compute shaders, best first. OpenGL comes last of its kind, as it has the fewest features."""
    found = [
        x for x in native().gpu.enumerate_adapters_sync() if x.limits["max-compute-invocations-per-workgroup"] >= 256
    ]
    return sorted(found, key=lambda x: (list(KINDS).index(kind_of(x)), x.info["backend_type"].startswith("OpenGL")))


def choose(wanted: AdapterLike) -> Any:
    """The best adapter; or the one with a number, or the best whose description contains some text."""
    found, wanted = adapters(), (os.environ.get("MONOTENSOR_ADAPTER") or None) if wanted is None else wanted
    if not found:
        raise BackendError(
            "there is no WebGPU adapter: install your GPU's Vulkan driver, or a software one "
            "(Debian: apt install mesa-vulkan-drivers), or use backend='ndarray'"
        )
    for number, adapter in enumerate(found):
        if wanted in (None, number, str(number)):
            return adapter
    for adapter in found:
        if isinstance(wanted, str) and not wanted.isdecimal() and wanted.lower() in describe(adapter).lower():
            return adapter
    listed = "; ".join(f"{number}: {describe(adapter)}" for number, adapter in enumerate(found))
    raise BackendError(f"no adapter matches {wanted!r}; choose a number or a part of a name from {listed}")
