"""Checks of the numbers that optimisers and schedules are given."""

import math
from numbers import Integral, Real

from monotensor.runtime.errors import OptionError


def check_range(below: float = math.inf, **options: object) -> None:
    """Each option is a number from 0 up to, but without, a limit."""
    for name, value in options.items():
        if not isinstance(value, Real) or value < 0 or not value < below:
            wanted = "a finite number of 0 or more" if below == math.inf else f"at least 0 and below {below}"
            raise OptionError(f"{name} must be {wanted}, not {value!r}")


def check_count(**options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, Integral) or int(value) < 1:
            raise OptionError(f"{name} must be an integer of 1 or more, not {value!r}")
