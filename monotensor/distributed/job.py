"""The processes of an MPI job. Each function takes an mpi4py communicator, and by default means them all."""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias, TypeVar

from monotensor.runtime.errors import BackendError, DTypeError, OptionError, ShapeError
from monotensor.tensors.dispatch import TRANSFORM
from monotensor.tensors.module import Module
from monotensor.tensors.state import State
from monotensor.transforms.nested import list_states

T = TypeVar("T")
Communicator: TypeAlias = Any


@cache
def mpi() -> Any:
    """mpi4py's module. From here on an uncaught exception ends the whole job, whose others would wait for ever."""
    try:
        module = import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the second, if it finds no MPI library
        raise BackendError(
            f"training on several processes needs MPI: pip install 'monotensor[mpi]' ({error})"
        ) from None
    report = sys.excepthook

    def abort(*error: Any) -> None:
        report(*error)
        sys.stdout.flush()
        import_module("mpi4py.run").set_abort_status(error[1])

    if module.COMM_WORLD.size > 1:
        sys.excepthook = abort
    return module


def communicator(comm: Communicator = None) -> Communicator:
    if comm is None:
        return mpi().COMM_WORLD
    if not isinstance(comm, mpi().Intracomm) or not comm:
        raise DTypeError(f"a group of processes is given as an mpi4py communicator, such as COMM_WORLD, not {comm!r}")
    return comm


def rank(comm: Communicator = None) -> int:
    """The number of this process, from 0."""
    return int(communicator(comm).rank)


def size(comm: Communicator = None) -> int:
    """How many processes there are: 1, without mpiexec."""
    return int(communicator(comm).size)


def on_first(comm: Communicator, action: Callable[[], T]) -> T:
    """Do something in process 0 alone. Every process gets its result, or its exception."""
    result = failure = None
    if comm.rank == 0:
        try:
            result = action()
        except Exception as error:
            failure = error
    result, sent = comm.bcast((result, failure))
    if sent is not None:
        raise failure or sent
    return result  # type: ignore[no-any-return]


def broadcast(*objects: Module | Mapping[str, State] | State, comm: Communicator = None) -> None:
    """Give every process the values that process 0 has, in some modules, optimisers and `State`."""
    group = communicator(comm)
    if TRANSFORM.get() is not None:
        raise OptionError("broadcast cannot be part of a transformed function; call it once, before training")
    held = [each.states() if isinstance(each, Module) else each for each in objects]
    states = [state for each in held for state in list_states("broadcast", each)]
    types = group.allgather([(state.value.shape, state.value.dtype.name) for state in states])
    if others := [number for number, each in enumerate(types) if each != types[0]]:
        raise ShapeError(
            f"process {others[0]} has State of other shapes or dtypes than process 0; build one model in all"
        )
    for state in states:
        array = state.value.numpy()
        group.Bcast(array.reshape(-1).view("uint8"))
        if group.rank:
            state.value = array
