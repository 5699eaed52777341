"""What `fit` does together with other processes, and the same for a process that is alone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from threading import Event
from typing import Any, TypeAlias, TypeVar, final

import numpy as np

from monotensor.distributed import average, broadcast
from monotensor.distributed.job import Communicator, communicator, on_first
from monotensor.optim import Optimizer
from monotensor.runtime.errors import OptionError
from monotensor.tensors import random
from monotensor.tensors.dtypes import Float, kind_of, working
from monotensor.tensors.functions.operands import as_tensor
from monotensor.tensors.state import Param, State
from monotensor.tensors.tensor import AnyTensor
from monotensor.training.batches import Batch, Batches
from monotensor.training.metrics import Objective, Step
from monotensor.transforms.grad import grad
from monotensor.transforms.jit import jit

T = TypeVar("T")
Gradients: TypeAlias = Mapping[str, AnyTensor]


def _gradients(objective: Objective, optimizer: Optimizer, batch: Batch) -> tuple[Gradients, AnyTensor]:
    params = {name: param for name, param in optimizer.params.items() if not param.frozen}
    grads, scores = grad(objective, params, has_aux=True)(batch)
    return grads, as_tensor(scores)


@final
class Alone:
    rank, size = 0, 1

    def on_first(self, action: Callable[[], T]) -> T:
        return action()

    def start(self, objective: Objective, optimizer: Optimizer, *data: Batches | None) -> None:
        pass

    def any(self, answer: bool) -> bool:
        return answer

    def steps(
        self, objective: Objective, optimizer: Optimizer, compile: bool, asked: Event
    ) -> tuple[Step, Step, Event]:
        """The step of training, that of validation, and the event on which to stop."""

        def step(batch: Batch) -> AnyTensor:
            grads, scores = _gradients(objective, optimizer, batch)
            optimizer.step(grads)
            return scores

        return objective.prepared(step, compile), objective.prepared(objective.scores, compile), asked


@final
class Team:
    """After each step all its processes hold the same model, optimiser and random stream."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self.rank, self.size = comm, int(comm.rank), int(comm.size)

    def on_first(self, action: Callable[[], T]) -> T:
        return on_first(self._comm, action)

    def start(self, objective: Objective, optimizer: Optimizer, *data: Batches | None) -> None:
        seen = self._comm.allgather([each and each.fingerprint() for each in data])
        if others := [number for number, each in enumerate(seen) if each != seen[0]]:
            raise OptionError(
                f"process {others[0]} has other data or batches than process 0; give every process all of the data, "
                "and fit shares out each batch"
            )
        broadcast(objective.model, optimizer, random.state, comm=self._comm)

    def any(self, answer: bool) -> bool:
        return any(self._comm.allgather(answer))

    @contextmanager
    def _own_draws(self) -> Iterator[None]:
        """Another key in each process, so that their examples get different dropout masks."""
        mine = np.array([0, self.rank, 0], np.uint32)
        random.state.value ^= mine
        try:
            yield
        finally:
            random.state.value ^= mine

    def steps(
        self, objective: Objective, optimizer: Optimizer, compile: bool, asked: Event
    ) -> tuple[Step, Step, Event]:
        """The wish to stop travels with the gradients, so that all stop after the same step."""
        model, agreed = objective.model, Event()
        home = next(iter(optimizer.params.values())).stored
        weight, wish = (State(home.backend.from_numpy(np.zeros((), working(home.dtype)))) for _ in range(2))
        buffers = [x for x in model.states().values() if x.persistent and not isinstance(x, Param)]
        buffers = [x for x in buffers if kind_of(x.stored.dtype) is Float]

        def learn(batch: Batch) -> Any:
            before = [state.value for state in buffers]
            with self._own_draws():
                grads, scores = _gradients(objective, optimizer, batch)
            written = {str(at): x.value for at, x in enumerate(buffers) if x.value is not before[at]}
            return scores, grads, written

        def update(grads: Gradients, written: Gradients) -> None:
            optimizer.step(grads)
            for at, value in written.items():  # such as batch norm's running means
                buffers[int(at)].value = value

        def score(batch: Batch) -> Any:
            with self._own_draws():
                return (objective.scores(batch),)

        def shared(local: Callable[[Batch], Any], finish: Callable[..., None]) -> Step:
            one_program = compile and home.backend.name == "ndarray"  # others cannot call MPI, and get one each side
            if compile and not one_program:
                local, finish = objective.prepared(local, True), jit(finish)

            def whole(batch: Batch) -> Any:
                wishes, (scores, *rest) = average((wish.value, local(batch)), weight.value, comm=self._comm)
                if rest:
                    finish(*rest)
                return wishes, scores

            run: Any = objective.prepared(whole, one_program)

            def step(batch: Any) -> Any:
                if weight.value.item() != batch.own:
                    weight.value = batch.own
                if asked.is_set():
                    wish.value = 1
                wishes, scores = run(list(batch))
                if wishes.item():
                    agreed.set()
                return scores

            return step

        return shared(learn, update), shared(score, update), agreed


def team_for(distributed: bool | Communicator) -> Alone | Team:
    if distributed is False or distributed is None:
        return Alone()
    comm = communicator(None if distributed is True else distributed)
    return Team(comm) if comm.size > 1 else Alone()
