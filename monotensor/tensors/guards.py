"""What shape rules demand of symbolic sizes: either sizes become one, or each call checks a guard."""

from dataclasses import dataclass

from monotensor.runtime.errors import TraceError
from monotensor.tensors.symbolic import (
    KNOWLEDGE,
    Condition,
    Size,
    Variable,
    at_most,
    key,
    linear,
    same,
    substitute,
    terms,
    variables,
)


@dataclass(frozen=True, eq=False)
class Guard:
    """A condition that every call must meet, and the operation that needs it."""

    condition: Condition
    reason: str

    def __str__(self) -> str:
        return f"{self.condition} (for {self.reason})"


class Assumptions:
    """The solved sizes and the guards of one trace."""

    def __init__(self) -> None:
        self.solved: dict[Variable, Size] = {}
        self.guards: list[Guard] = []

    def resolve(self, size: Size) -> Size:
        return substitute(size, self.solved)

    def decide(self, condition: Condition) -> bool | Condition:
        asked = condition.under(self.resolve)
        if isinstance(asked, bool):
            return asked
        slack = asked.right - asked.left
        for known in (guard.condition for guard in self.guards):
            known_slack = known.right - known.left
            if asked.relation == "<=":
                if at_most(known_slack, slack) or at_most(known_slack, -slack - 1):
                    return at_most(known_slack, slack)
            elif known.relation == "==" and (same(slack, known_slack) or same(slack, -known_slack)):
                return asked.relation == "=="
        return asked

    def assume(self, condition: Condition, reason: str) -> bool:
        """Take an `==` or `<=` condition as true from here on. False if it cannot be."""
        left = self.decide(condition)
        if isinstance(left, bool):
            return left
        solution = _solve(left.left - left.right) if left.relation == "==" else None
        if solution is None:
            self.guards.append(Guard(left, reason))
            return True
        variable, value = solution
        self.solved = {name: substitute(size, {variable: value}) for name, size in self.solved.items()}
        self.solved[variable] = value
        earlier, self.guards = self.guards, []
        in_range = [Condition(variable.low, "<=", value), Condition(value, "<=", variable.last)]
        earlier += [Guard(bound, f"the bounds of {variable}") for bound in in_range]
        return all(self.assume(guard.condition, guard.reason) for guard in earlier)


def _solve(zero: Size) -> tuple[Variable, Size] | None:
    """A variable and its value where `zero == 0`. Sizes that the user did not name (`x.0`) give way first."""
    for variable in sorted(variables(zero), key=lambda name: ("." in name.name, key(name)), reverse=True):
        match linear(zero, variable):
            case (int(slope), rest) if all(coefficient % slope == 0 for _, coefficient in terms(rest)):
                return variable, -rest // slope
    return None


def require(condition: bool | Condition, reason: str) -> bool:
    """Whether a shape rule's condition holds. One that depends on run-time sizes is made to."""
    if not isinstance(condition, Condition):
        return condition
    known = KNOWLEDGE.get()
    if known is None:
        raise TraceError(f"{reason} was given a symbolic size outside the function being traced; pass an integer")
    return known.assume(condition, reason)
