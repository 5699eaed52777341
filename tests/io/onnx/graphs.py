"""Writes small models in ONNX's text form, and compares their results with ONNX Runtime's."""

import os

import numpy as np
import onnx

import monotensor as mt


def model(text, opset=20, functions="", **weights):
    """`text` is a graph without its name. Keywords are its initialisers."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "local" : 1]>'
    proto = onnx.parser.parse_model(f"{header} graph {text} {functions}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return proto


def one_node(kind, inputs, outputs=1, opset=20, constant=(), **attributes):
    """A model of one node and its arguments. None leaves an input out; those numbered in `constant` are stored."""
    domain, _, name = kind.rpartition(".")
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    results = [f"y{at}" for at in range(outputs)] if isinstance(outputs, int) else outputs
    given = {names[at]: np.asarray(x) for at, x in enumerate(inputs) if x is not None and at not in constant}
    declared = [
        onnx.helper.make_tensor_value_info(key, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for key, x in given.items()
    ]
    proto = model("() => () {}", opset, **{names[at]: inputs[at] for at in constant})
    proto.graph.node.append(onnx.helper.make_node(name, names, results, domain=domain, **attributes))
    proto.graph.input.extend(declared)
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, filter(None, results)))
    return proto, list(given.values())


def reference(proto, *arrays):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as it is imported
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {x.name: np.asarray(a) for x, a in zip(session.get_inputs(), arrays, strict=True)})


def assert_same(got, expected, label=""):
    for ours, theirs in zip(got if isinstance(got, tuple) else [got], expected, strict=True):
        rtol = 1e-4 * (theirs.dtype.kind == "f")
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=rtol, atol=2e-5, strict=True, err_msg=label)


def assert_agrees(proto, *calls, **options):
    """Eagerly, and as one program for all the calls, which is returned."""
    module = mt.load_onnx(proto, **options)
    fast = mt.specialize(module)
    for arrays in calls:
        expected = reference(proto, *arrays)
        assert_same(module(*arrays), expected, "eager")
        assert_same(fast(*arrays), expected, "specialised")
    return fast
