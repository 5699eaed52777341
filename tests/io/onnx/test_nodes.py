"""The standard's node tests: each passes or is refused, and none gives a wrong value."""

import re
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


def specialised(chosen, **options):
    outcomes = {}
    for start in range(0, len(chosen), BATCH):
        outcomes |= node_cases.run_specialised(chosen[start : start + BATCH], **options)
    refused = [case for case in chosen if outcomes[case.name] == REFUSED and is_plain(case)]
    assert not [case.name for case in refused if node_cases.prepare(case)]


def test_a_sample_passes_specialised():
    specialised(cases()[::17])


@pytest.mark.full
@pytest.mark.parametrize("part", range(PARTS))
def test_all_pass_specialised(part):
    specialised(cases()[part::PARTS])


@pytest.mark.full
def test_a_sample_passes_with_run_time_sizes():
    """Left out are those that need some size to be fixed."""
    chosen = [case for case in cases() if not re.search("expanded|padded_kv|causal_conv|linear_attention", case.name)]
    specialised(chosen[::11], symbolic=True)


def test_the_table_of_operators_is_up_to_date():
    assert onnx_operators.PAGE.read_text() == onnx_operators.page(), "run tools/onnx_operators.py"
