"""The node tests that the `onnx` package generates, and how a run of one is judged."""

import contextlib
import copy
import re
import warnings
from functools import cache

import numpy as np
import onnx
from onnx import TensorProto

import monotensor as mt
from monotensor.io.onnx.arrays import computed_as
from monotensor.io.onnx.backend import OnnxBackend
from monotensor.io.onnx.values import UnknownValueError
from monotensor.transforms.tracing import trace

PASSED, REFUSED, RANDOM, ROUNDED = "passed", "refused", "random", "rounded"
# These ask for more than their own arithmetic gives, such as log(1 + 3e-8) in float32, or for its rounding errors.
# They are held to two roundings of their largest value, and do not count as passed.
TOO_TIGHT = re.compile(r"logsoftmax_small_log_probability_.*_expanded|dft_inverse(_opset19)?$|4d_causal_fp16_expanded")
DRAWING = ("Bernoulli", "RandomUniformLike")


@cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def is_plain(case):
    """Whether it uses only the default domain, and tensors of numbers or bools of a usual width."""
    graph = case.model.graph
    plain = all(computed_as(x.type.tensor_type.elem_type) is not None for x in (*graph.input, *graph.output))
    return plain and all(node.domain in ("", "ai.onnx") for node in nodes(graph))


def draws(case):
    """Whether the expected values are those of NumPy's random numbers."""
    training = case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name
    return training or any(node.op_type in DRAWING for node in nodes(case.model.graph))


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in values]


def check(case, got):
    """As the standard's runner compares. Of random draws, only the shapes and types can be."""
    expected = arrays(case.data_sets[0][1])
    assert len(got) == len(expected), case.name
    try:
        _compare(case, list(got), expected, case.atol)
    except AssertionError:
        if not TOO_TIGHT.search(case.name):
            raise
        _compare(case, list(got), expected, 2 * np.finfo(expected[0].dtype).eps * abs(expected[0]).max())
        return ROUNDED
    return RANDOM if draws(case) else PASSED


def _compare(case, ours, theirs, atol):
    if theirs is None or isinstance(theirs, list):
        assert type(ours) is type(theirs), case.name
        for pair in zip(ours or (), theirs or (), strict=True):
            _compare(case, *pair, atol)
        return
    theirs = np.asarray(theirs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), case.name
    if draws(case):
        return
    if theirs.dtype.kind in "iub":
        np.testing.assert_array_equal(ours, theirs, err_msg=case.name)
    else:
        rtol = max(case.rtol, 2**-6) if theirs.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol, atol, err_msg=case.name)


def prepare(case):
    """The case behind `onnx.backend`, or None if the model is refused for what it names."""
    try:
        return OnnxBackend.prepare(case.model)
    except mt.FormatError as error:
        if "uses what is not supported" not in str(error):
            raise
        return None


def run_eagerly(case):
    prepared = prepare(case)
    return REFUSED if prepared is None else check(case, prepared.run(arrays(case.data_sets[0][0])))


def _unsized(case):
    model = copy.deepcopy(case.model)
    for x in model.graph.input:
        if x.type.HasField("tensor_type"):
            x.type.tensor_type.ClearField("shape")
    (twin := copy.copy(case)).model = model
    return twin


def _specs(case, module, arguments, symbolic):
    """Equal sizes of a case share a name, if it can be traced so. Those of 0 and 1 stay."""
    if symbolic and all(isinstance(x, np.ndarray) for x in arguments):
        specs = [mt.Spec([f"{case.name}_{n}" if n > 1 else n for n in x.shape], x.dtype) for x in arguments]
        with contextlib.suppress(mt.TraceError):
            trace({"run": (module, *specs)}, mt.get_backend(), False)
            return specs
    return arguments


def run_specialised(batch, symbolic=False, **options):
    """The outcome of each case. They are compiled as one program, with the inputs that decide shapes as constants."""
    outcomes, ready = {}, {}
    for case in batch:
        outcomes[case.name], prepared = REFUSED, prepare(_unsized(case) if symbolic else case)
        try:
            if prepared is not None:
                ready[case.name] = case, prepared, *prepared.traceable(arrays(case.data_sets[0][0]))
        except UnknownValueError:
            pass

    def together(inputs):
        return {name: module(*inputs[name]) for name, (_, _, module, _) in ready.items()}

    inputs = {name: arguments for name, (*_, arguments) in ready.items()}
    specs = {name: _specs(case, module, inputs[name], symbolic) for name, (case, _, module, _) in ready.items()}
    results = mt.specialize(together, specs, **options)(inputs) if ready else {}
    for name, (case, prepared, _, _) in ready.items():
        outcomes[name] = check(case, prepared.as_declared(results[name]))
    return outcomes
