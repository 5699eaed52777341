"""`Optimizer`: all that the rules of update share, which is groups, schedules, clipping and accumulation."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias, TypedDict, final

import numpy as np

from monotensor.optim.checks import check_count, check_range
from monotensor.optim.clipping import as_gradients, clip_by_norm, clip_by_value
from monotensor.optim.groups import Follower, Group, Parameters, Rated
from monotensor.optim.schedules import Schedule
from monotensor.runtime.errors import DTypeError, OptionError, ShapeError
from monotensor.tensors.dtypes import is_half, working
from monotensor.tensors.functions.creation import full_like, zeros_like
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.functions.widening import widened
from monotensor.tensors.module import Module
from monotensor.tensors.state import State
from monotensor.tensors.tensor import AnyTensor
from monotensor.transforms.control_flow import cond

Params: TypeAlias = Mapping[str, State] | Module
Gradients: TypeAlias = Mapping[str, AnyTensor]


class Shared(TypedDict, total=False):
    """The options of every optimiser."""

    maximize: bool
    schedule: Schedule | None
    clip_value: float | None
    clip_norm: float | None
    accumulate: int
    groups: Sequence[Mapping[str, Any]]


@final
@dataclass(frozen=True)
class Update:
    """What a rule is given for one parameter. `factors` are its own elements of the rule's `factors`."""

    name: str
    value: AnyTensor
    grad: AnyTensor
    rate: AnyTensor
    factors: Sequence[AnyTensor]


class Optimizer(Rated, ABC):
    """The base of optimisers. A subclass sets its options as attributes, calls `__init__`, and writes `updated`.

    `schedule` gives a factor on every rate. `accumulate=n` averages the gradients of n calls into one update, and
    `clip_value` and then `clip_norm` limit that average. Each of `groups` has `"params"`, which are patterns of names,
    parameters or modules, and other values of options for them; where groups overlap, the later one decides.

    For a parameter of 16-bit floats, a rule works in float32 on a `master` copy, in which small steps add up.
    """

    weight_decay = 0.0

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        maximize: bool = False,
        schedule: Schedule | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        groups: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self.check()
        check_range(clip_value=clip_value or 0, clip_norm=clip_norm or 0)
        if 0 in (clip_value, clip_norm):
            raise OptionError("clipping at 0 would leave no gradient; None is no clipping")
        check_count(accumulate=accumulate)
        if schedule is not None and not callable(schedule):
            raise DTypeError(f"schedule must be a function of the step, as optim.cosine_decay(100), not {schedule!r}")
        self.params = Parameters.checked(params)
        self.maximize, self.schedule, self.accumulate = maximize, schedule, accumulate
        self.clip_value, self.clip_norm = clip_value, clip_norm
        self.rate = self._new_rate(lr)
        self.groups = [self._new_group(group) for group in ([groups] if isinstance(groups, Mapping) else groups)]
        self.steps = self._new_state(0)
        self.counts = self._new_state([0] * len(self.params))  # in the order of the sorted names
        for name, param in self.params.items():
            moments = self._rule_for(name).moments() | ({"accumulated": 0} if accumulate > 1 else {})
            exact = widened(param.stored)
            for moment, start in moments.items():
                vars(self).setdefault(moment, {})[name] = Follower(param, full_like(exact, start))
            if is_half(param.stored.dtype):
                vars(self).setdefault("master", {})[name] = Follower(param, exact)
        if accumulate > 1:
            self.pending = self._new_state(0)
        for path, state in self.states().items():
            state.default_name = f"optimizer.{path}"

    def check(self) -> None:
        """Refuse options that are out of range."""
        check_range(weight_decay=self.weight_decay)

    def moments(self) -> dict[str, float]:
        """The name and the first value of each tensor that is kept beside a parameter."""
        return {}

    def factors(self, rate: AnyTensor, counts: AnyTensor) -> Sequence[AnyTensor]:
        """Vectors that are computed once for all parameters, from how often each has been updated, now included."""
        return ()

    @abstractmethod
    def updated(self, update: Update) -> AnyTensor:
        """The parameter's new value. Work on each element alone, and a program updates it in one pass."""

    def moment(self, kind: str, update: Update) -> State:
        """One of `moments`, for the parameter that is being updated."""
        state: State | None = vars(self).get(kind, {}).get(update.name)
        if state is None:
            raise OptionError(f"the options now need {kind}, which they did not at first; make a new optimiser")
        return state

    def decayed(self, update: Update) -> AnyTensor:
        """The gradient with that of the L2 penalty."""
        return update.grad + self.weight_decay * update.value if self.weight_decay else update.grad

    @property
    def current_lr(self) -> AnyTensor:
        """The rate of the next update: `lr` times the schedule."""
        if self.schedule is None:
            return self.lr
        return self.lr * self.schedule(self.steps.value.astype(self.lr.dtype))

    def step(self, grads: Gradients) -> None:
        """Update the parameters that have a gradient here and are not frozen."""
        given = {name: self._checked(name, grad) for name, grad in as_gradients("an optimiser's step", grads).items()}
        live = {name: grad for name, grad in given.items() if not self.params[name].frozen}
        if not live:
            raise OptionError("every parameter that has a gradient is frozen, so there is nothing to update")
        if self.accumulate == 1:
            self._apply(live, {})
            return
        totals: dict[str, State] = vars(self)["accumulated"]
        for name, grad in live.items():
            totals[name].value += grad
        self.pending.value = (self.pending.value + 1) % self.accumulate

        def flush() -> None:
            absent = [name for name in totals if name not in live and not self.params[name].frozen]
            earlier = {name: (totals[name].value != 0).any() for name in absent}
            self._apply({name: totals[name].value / self.accumulate for name in (*live, *absent)}, earlier)
            for total in totals.values():
                total.value = zeros_like(total.value)

        cond(self.pending.value == 0, flush, lambda: None)

    def _apply(self, grads: Gradients, only_if: Mapping[str, AnyTensor]) -> None:
        """One update. A parameter in `only_if` takes part where its condition holds."""
        if self.clip_value is not None:
            grads = clip_by_value(grads, self.clip_value)
        if self.clip_norm is not None:
            grads = clip_by_norm(grads, self.clip_norm)
        places = {name: place for place, name in enumerate(sorted(self.params))}
        moving = 1 if len(grads) == len(places) else np.array([name in grads for name in places], np.int64)
        counts = self.counts.value + moving
        for name, takes_part in only_if.items():
            counts = counts.at[places[name]].add(takes_part.astype(counts.dtype) - 1)
        alike: dict[object, list[str]] = {}
        for name, grad in grads.items():
            alike.setdefault((grad.dtype, *[name in group.names for group in self.groups]), []).append(name)
        for names in alike.values():
            rule, dtype = self._rule_for(names[0]), grads[names[0]].dtype
            rate = rule.current_lr.astype(dtype)
            factors = rule.factors(rate, counts.astype(dtype))
            for name in names:
                move = partial(rule._move, name, grads[name], rate, [x[places[name]] for x in factors])
                if name in only_if:
                    cond(only_if[name], move, lambda: None)
                else:
                    move()
        self.counts.value = counts
        self.steps.value += 1

    def _move(self, name: str, grad: AnyTensor, rate: AnyTensor, factors: Sequence[AnyTensor]) -> None:
        param, master = self.params[name], vars(self).get("master", {}).get(name)
        value = param.value
        if master is not None:  # which no longer counts where something else has changed the parameter
            value = where(master.value.astype(value.dtype) == value, master.value, widened(value))
        value = self.updated(Update(name, value, -grad if self.maximize else grad, rate, factors))
        if master is not None:
            master.value, value = value, value.astype(param.stored.dtype)
        param.value = value

    def _checked(self, name: str, grad: AnyTensor) -> AnyTensor:
        if name not in self.params:
            raise OptionError(
                f"there is a gradient for {name}, which is none of this optimiser's parameters "
                f"({', '.join(self.params)}); give mt.grad and the optimiser the same ones, as in "
                "mt.grad(f, optimizer.params), and make the optimiser before freezing any that will thaw"
            )
        value = self.params[name].value
        if grad.shape != value.shape:
            raise ShapeError(f"{name} has the shape {value.shape}, but its gradient has {grad.shape}")
        return grad.to(value.backend).astype(working(value.dtype))

    def _rule_for(self, name: str) -> Self:
        """This optimiser with the options that the groups give to one parameter. It shares all `State`."""
        rule = self
        for group in self.groups:
            if name in group.names:
                rule = copy(rule)
                vars(rule).update(group.options, rate=group.rate or rule.rate)
                rule.check()
        return rule

    def _new_state(self, value: Any, dtype: Any = None) -> State:
        return Follower(next(iter(self.params.values())), value, dtype)

    def _new_rate(self, lr: float) -> State:
        check_range(lr=lr)
        return self._new_state(lr, np.result_type(*{working(param.stored.dtype) for param in self.params.values()}))

    def _new_group(self, given: Mapping[str, Any]) -> Group:
        if not isinstance(given, Mapping) or "params" not in given:
            raise DTypeError(f"a group is a dict such as {{'params': '*.bias', 'weight_decay': 0}}, not {given!r}")
        own = inspect.signature(type(self)).parameters.keys() & vars(self).keys() - {
            "params",
            *Shared.__optional_keys__,
        }
        allowed = sorted(own | {"lr", "maximize", "schedule"})
        options = {key: value for key, value in given.items() if key not in ("params", "lr")}
        if unknown := [key for key in options if key not in allowed]:
            raise OptionError(f"a group of {type(self).__name__} may set {', '.join(allowed)}, but not {unknown[0]}")
        rate = self._new_rate(given["lr"]) if "lr" in given else None
        return Group(self.params.select(given["params"]), rate, options)

    def __repr__(self) -> str:
        count = sum(int(param.stored.size) for param in self.params.values())
        progress = f"lr={self._own_rate().stored:g}, steps={self.steps.stored:d}"
        return f"{type(self).__name__}({progress})  # updates {count:,} parameter{'s' * (count != 1)}"
