"""`vmap`: a function of one example as a function of many."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from monotensor.runtime.errors import DTypeError, OptionError, ShapeError
from monotensor.tensors.dispatch import backend_for
from monotensor.tensors.functions.operands import as_axis, as_shape, as_tensor
from monotensor.tensors.functions.shapes import moveaxis
from monotensor.tensors.guards import require
from monotensor.tensors.module import Module, members
from monotensor.tensors.state import State
from monotensor.tensors.symbolic import Size
from monotensor.tensors.tensor import AnyTensor
from monotensor.transforms.batching import Batching
from monotensor.transforms.nested import States, check_functions, in_place_of, list_states, mapped

MappedStates: TypeAlias = States | Mapping[int, States] | None


def _with_axes(name: str, axes: Any, value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Change each leaf, given its axis. One axis, or None, stands for all of a nested value."""
    if axes is None or isinstance(axes, int | np.integer):
        return mapped(value, lambda leaf: change(leaf, axes))
    if isinstance(axes, dict) and isinstance(value, dict) and axes.keys() == value.keys():
        return {key: _with_axes(name, axes[key], item, change) for key, item in value.items()}
    if isinstance(axes, tuple | list) and isinstance(value, tuple | list) and len(axes) == len(value):
        items = [_with_axes(name, *pair, change) for pair in zip(axes, value, strict=True)]
        return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
    outline = mapped(value, lambda leaf: 0)
    raise OptionError(f"vmap's {name} must be an integer or None, or nested as in {outline}; got {axes!r}")


def _axes_of_states(*groups: MappedStates) -> dict[State, int]:
    axes: dict[State, int] = {}
    for group in (group for group in groups if group is not None):
        by_axis: Any = group if isinstance(group, Mapping) and all(type(key) is int for key in group) else {0: group}
        for axis, states in by_axis.items():
            for state in list_states("vmap", states.states() if isinstance(states, Module) else states):
                if axes.setdefault(state, axis) != axis:
                    raise OptionError(f"vmap was given the axes {axes[state]} and {axis} for one {state}; use one")
    return axes


def _moved(x: AnyTensor, source: int, destination: int) -> AnyTensor:
    return x if source == destination else moveaxis(x, source, destination)


def _common_size(stacks: list[AnyTensor], axis_size: Size | None) -> Size:
    sizes = [*[x.shape[0] for x in stacks], *(() if axis_size is None else as_shape("vmap", axis_size))]
    if not sizes:
        raise OptionError("vmap has nothing to map over; give an argument an axis, or pass in_states or axis_size")
    if not all(require(size == sizes[0], "vmap") for size in sizes):
        raise ShapeError(f"vmap needs the same number of examples on every mapped axis, but got {sizes}")
    return sizes[0]


def vmap(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    in_states: MappedStates = None,
    out_states: MappedStates = None,
    *,
    axis_size: Size | None = None,
) -> Callable[..., Any]:
    """The function that calls `fn` for each example along an axis and stacks the results, without a loop.

    `in_axes` has an axis for each positional argument, or None for one that all examples share; `out_axes` has one for
    each result. Keyword arguments are mapped along axis 0. Each example reads and writes its own slice, along axis 0,
    of the `State` in `in_states` and `out_states`, or along another if they are given as `{axis: states}`. A `State`
    that `fn` makes gets such an axis. Each example has its own random draws.
    """
    check_functions("vmap", fn)
    state_axes = _axes_of_states(in_states, out_states)

    @in_place_of(fn, same_arguments=False)
    def for_all(*args: Any, **kwargs: Any) -> Any:
        stacks: list[AnyTensor] = []

        def collect(leaf: Any, axis: int | None) -> None:
            if axis is not None:
                if isinstance(leaf, Module | State):
                    raise DTypeError(f"vmap maps a {type(leaf).__name__} through in_states; give it the in_axes None")
                x = as_tensor(leaf)
                stacks.append(_moved(x, as_axis(f"vmap over shape {x.shape}", axis, x.ndim), 0))

        def each_input(change: Callable[[Any, int | None], Any]) -> tuple[Any, Any]:
            return _with_axes("in_axes", in_axes, args, change), _with_axes("in_axes", 0, kwargs, change)

        for state, axis in state_axes.items():
            collect(state.value, axis)
        each_input(collect)
        batching = Batching(backend_for(stacks), _common_size(stacks, axis_size))
        supply = map(batching.mapped, stacks)
        batching.held.update(zip(state_axes, supply, strict=False))
        own_args, own_kwargs = each_input(lambda leaf, axis: leaf if axis is None else next(supply))
        with batching.active():
            result = fn(*own_args, **own_kwargs)

        def stacked(leaf: Any, axis: int | None) -> Any:
            if axis is None and getattr(leaf, "backend", None) is batching:
                raise ShapeError("vmap's out_axes is None for a result that differs from example to example")
            if axis is None or isinstance(leaf, Module | State):
                return leaf
            x = batching.examples(as_tensor(leaf, batching.below)).stacked()
            return _moved(x, 0, as_axis("vmap's out_axes", axis, x.ndim))

        results = _with_axes("out_axes", out_axes, result, stacked)
        for state in [*batching.held, *[member for _, member in members(result) if isinstance(member, State)]]:
            if state.stored.backend is batching:
                batching.adopt_below(state, stacked(batching.read(state), 0))
            elif state in batching.written and state in state_axes:
                state.value = stacked(batching.held[state], state_axes[state])
        batching.held.clear()
        return results

    return for_all
