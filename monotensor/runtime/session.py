"""Sessions, and the call itself: straight into native code if the arguments are exact, else through the checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, Self, TypeAlias

from . import abi, status
from .errors import BackendError, BoundsError, DTypeError, ShapeError
from .runnable import AnyLane, Runnable
from .signature import Array, as_array, bind_arguments, bind_sizes, check_output
from .trees import LEAF, Named, leaves_like, put_together

# Given a call's inputs, gives them as arrays where it can, and the way to make results of the same sort, if any.
Adapter: TypeAlias = Callable[[list[Any]], tuple[list[Any], Callable[[Array], Any] | None]]


class Lanes:
    """The state of a session, and its idle lanes: for calls that leave the state alone, and for those that touch it.

    If there is state, the second sort has one lane, so holding it is holding the state.
    """

    def __init__(self, program: Runnable) -> None:
        self.program: Runnable | None = program
        self.state = program.new_state()
        self._exclusive = bool(program.manifest["state"])
        first = [program.lane(self.state)]
        self.idle = ([] if self._exclusive else first, first)

    def open(self) -> Runnable:
        if self.program is None:
            raise BackendError("this program is closed; specialise or load it again")
        return self.program

    def take(self, touches_state: bool) -> tuple[AnyLane, list[AnyLane]]:
        """A lane, and the list to put it back on."""
        idle, program = self.idle[touches_state], self.open()
        try:
            return idle.pop(), idle
        except IndexError:
            if self._exclusive and touches_state:
                raise BackendError(
                    "this session is in use by another call; give each thread its own .session()"
                ) from None
            return program.lane(self.state), idle

    @contextmanager
    def held(self, touches_state: bool = True) -> Iterator[AnyLane]:
        lane, home = self.take(touches_state)
        try:
            yield lane
        finally:
            home.append(lane)

    def close(self) -> None:
        # A call that is under way keeps its lane, and with it the code and the weights, until it returns.
        self.program, self.state, idle, self.idle = None, None, self.idle, ([], [])
        for lanes in idle:
            lanes.clear()

    def __reduce__(self) -> NoReturn:
        raise DTypeError("a session or an entry point cannot be pickled; pickle the whole program, or .get_state()")


class Entry:
    """One entry point of one session."""

    def __init__(self, lanes: Lanes, number: int, adapter: Adapter | None) -> None:
        self._lanes, self._number, self._adapter = lanes, number, adapter
        self._signature = signature = lanes.open().manifest["entries"][number]
        returns, self._stateful = signature["returns"], signature["stateful"]
        self._plain_inputs = all(tree == LEAF for tree in signature["parameters"].values())
        flat = {"tuple": [[i, LEAF] for i in range(len(signature["outputs"]))]}
        self._plain_results = returns in (LEAF, flat) and not isinstance(returns, Named)

    def call(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        idle = self._lanes.idle[self._stateful]
        if out is None and not named and self._plain_inputs:
            try:
                lane = idle.pop()
            except IndexError:
                return self._checked(args, named, out)
            try:
                result = lane.calls[self._number](args, None)
            finally:
                idle.append(lane)
            if result.__class__ is not int:
                return result if self._plain_results else self._nested(result)
            self._raise_if_failed(result)
        return self._checked(args, named, out)

    def _nested(self, result: Any, wrap: Callable[[Array], Any] | None = None) -> Any:
        arrays = result if isinstance(result, tuple) else (result,)
        return put_together(self._signature["returns"], iter(arrays) if wrap is None else map(wrap, arrays))

    def _raise_if_failed(self, code: int) -> None:
        if code == status.INDEX_OUT_OF_RANGE:
            raise BoundsError(f"an index, or attention's kv_length, is out of range in {self._signature['name']}")
        if code == status.TOO_LARGE:
            raise MemoryError(
                f"{self._signature['name']} sorts too long an axis of run-time size; give it a fixed size"
            )
        if code == status.KERNEL_FAILED:
            raise BackendError(f"a kernel raised an exception in {self._signature['name']}; an eager call shows which")

    def _checked(self, args: tuple[Any, ...], named: dict[str, Any], out: Any) -> Any:
        signature = self._signature
        plain = self._plain_inputs and not named and len(args) == len(signature["inputs"])
        leaves = list(args) if plain else bind_arguments(signature, args, named)
        leaves, wrap = (leaves, None) if self._adapter is None else self._adapter(leaves)
        outputs = None if out is None else tuple(leaves_like(signature["returns"], out, "out"))
        lane, home = self._lanes.take(self._stateful)
        try:
            result = lane.calls[self._number](tuple(leaves), outputs)
            if result.__class__ is int:
                self._raise_if_failed(result)
                result = self._converted(lane, leaves, outputs)
        finally:
            home.append(lane)
        return self._nested(result, wrap) if out is None else out

    def _converted(self, lane: AnyLane, leaves: list[Any], outputs: tuple[Any, ...] | None) -> Any:
        """Make the inputs and the workspace what the program needs, or say why they cannot be."""
        signature = self._signature
        arrays = [as_array(leaf, info) for leaf, info in zip(leaves, signature["inputs"], strict=True)]
        result = lane.calls[self._number](tuple(arrays), outputs)
        if result.__class__ is not int:
            return result
        self._raise_if_failed(result)
        workspace, shapes = lane.program.measure(self._number, bind_sizes(signature, arrays))
        for given, info, shape in zip(outputs or (), signature["outputs"], shapes, strict=False):
            check_output(given, info, shape)
        lane.reserve(workspace)
        result = lane.calls[self._number](tuple(arrays), outputs)
        if outputs is not None and result.__class__ is int and result == abi.DECLINED:
            # They are strided, or overlap the inputs or each other: compute beside them, and copy.
            result = lane.calls[self._number](tuple(arrays), None)
            if result.__class__ is not int:
                for given, array in zip(outputs, result if isinstance(result, tuple) else (result,), strict=True):
                    given[...] = array
        if result.__class__ is int:
            self._raise_if_failed(result)
            raise BackendError(f"an input of {signature['name']} changed its shape during the call")
        return result


class Session:
    """A program with state of its own. Call it, or, if it has several entry points, call each by its name."""

    __slots__ = ("__call__", "__dict__", "__weakref__")  # as a slot, `__call__` costs no frame of its own
    __call__: Callable[..., Any]

    def __init__(self, program: Runnable, adapter: Adapter | None = None) -> None:
        self._lanes, self._adapter = Lanes(program), adapter
        names = [signature["name"] for signature in program.manifest["entries"]]
        calls = {name: Entry(self._lanes, number, adapter).call for number, name in enumerate(names)}

        def choose(*args: Any, **named: Any) -> Any:
            raise DTypeError(f"this program has several entry points; call one of .{', .'.join(names)}")

        self.__call__ = calls[names[0]] if len(calls) == 1 else choose
        self._calls = calls

    def __getattr__(self, name: str) -> Callable[..., Any]:
        calls = vars(self).get("_calls", {})
        if name not in calls:
            raise AttributeError(f"this program has no entry point {name!r}; it has {', '.join(calls)}")
        call: Callable[..., Any] = vars(self).setdefault(name, calls[name])
        return call

    def session(self) -> Session:
        """A new session that shares this one's code and weights, with the state that they start with."""
        return Session(self._lanes.open(), self._adapter)

    def __copy__(self) -> Session:
        """A session that starts from this one's present state."""
        twin = self.session()
        twin.set_state(self.get_state())
        return twin

    def __deepcopy__(self, memo: object) -> Session:
        return self.__copy__()

    def reset(self) -> None:
        """Put the state back as it started."""
        with self._lanes.held() as lane:
            lane.program.reset(self._lanes.state)

    def get_state(self) -> dict[str, Array]:
        """A copy of every `State` that the program writes, keyed as the module is."""
        with self._lanes.held() as lane:
            return lane.program.read_state(self._lanes.state)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace some or all of the state. If any of it does not fit, none is changed."""
        if not isinstance(state, Mapping):
            raise DTypeError(f"set_state takes a dict such as get_state gives, not a {type(state).__name__}")
        with self._lanes.held() as lane:
            infos = {info["name"]: info for info in lane.program.manifest["state"]}
            if unknown := [name for name in state if name not in infos]:
                raise ShapeError(f"this session has no state called {unknown}; it has {list(infos)}")
            arrays = {name: as_array(value, infos[name]) for name, value in state.items()}
            for name, array in arrays.items():
                if array.shape != (shape := tuple(infos[name]["shape"])):
                    raise ShapeError(f"the state {name} must have shape {shape}, not {array.shape}")
            lane.program.write_state(self._lanes.state, arrays)

    def close(self) -> None:
        """Let go of the code, the weights and the buffers. Closing twice is harmless."""
        self._lanes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
