"""The conformance suite that every backend passes."""

from monotensor.testing.comparison import assert_matches
from monotensor.testing.suite import Report, all_cases, check_backend, check_case, check_contract

__all__ = ["Report", "all_cases", "assert_matches", "check_backend", "check_case", "check_contract"]
