"""The standard's node tests: each passes or is refused, and none gives a wrong value."""

from collections import Counter

import pytest

from tests.io.onnx import node_cases
from tests.io.onnx.node_cases import PASSED, REFUSED, cases, is_plain
from tools import onnx_operators

BATCH = 12  # cases in one program
PARTS = 8


def test_enough_pass_eagerly_and_the_rest_are_refused():
    outcomes = {case.name: node_cases.run_eagerly(case) for case in cases()}
    plain = Counter(outcomes[case.name] for case in cases() if is_plain(case))
    assert plain[PASSED] >= 1940, plain


def specialised(chosen):
    outcomes = {}
    for start in range(0, len(chosen), BATCH):
        outcomes |= node_cases.run_specialised(chosen[start : start + BATCH])
    lost = [case.name for case in chosen if outcomes[case.name] == REFUSED and node_cases.prepare(case)]
    assert not [case.name for case in chosen if case.name in lost and is_plain(case)]


def test_a_sample_passes_specialised():
    specialised(cases()[::11])


@pytest.mark.full
@pytest.mark.parametrize("part", range(PARTS))
def test_all_pass_specialised(part):
    specialised(cases()[part::PARTS])


def test_the_table_of_operators_is_up_to_date():
    assert onnx_operators.PAGE.read_text() == onnx_operators.page(), "run tools/onnx_operators.py"
