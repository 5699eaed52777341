"""Quantised files, against ONNX Runtime, and the room that their weights take in a program."""

import numpy as np
import onnx
import pytest

import monotensor as mt
from tests.draws import normal
from tests.io.onnx.graphs import assert_agrees, model, one_node, reference


def integers(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


X = (integers(2, 3, 4, 4), np.float32(0.03), np.uint8(120))
ROW = (integers(4), np.float32(0.05), np.uint8(7))
GRID, FINE = (np.float32(0.07), np.uint8(100)), (np.float32(1 / 256), np.uint8(0))
A, B = (integers(5, 8), *X[1:]), (integers(6, 8), np.abs(normal(6)) / 200, integers(6))
CASES = [
    ("QLinearAdd", (*X, *ROW, *GRID), {}),
    ("QLinearAdd", (*X, *ROW, GRID[0]), {}),
    ("QLinearMul", (*X, *ROW, *GRID), {}),
    ("QLinearSigmoid", (*X, *FINE), {}),
    ("QLinearLeakyRelu", (*X, *GRID), {"alpha": 0.3}),
    ("QLinearSoftmax", (*X, *FINE), {"axis": 1, "opset": 13}),
    ("QLinearSoftmax", (*X, *FINE), {"axis": 2, "opset": 11}),
    ("QLinearAveragePool", (*X, *GRID), {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
    ("QLinearGlobalAveragePool", (*X, *GRID), {"channels_last": 0}),
    ("QLinearConcat", (*GRID, *X, X[0], *ROW[1:]), {"axis": 1}),
    ("QLinearWhere", (X[0] > 99, *X, *ROW, *GRID), {}),
    ("QGemm", (*A, *B, np.arange(6, dtype=np.int32) * 999, *GRID), {"transB": 1, "alpha": 0.5}),
    ("QGemm", (A[0].T.copy(), *A[1:], *B), {"transA": 1, "transB": 1}),
    ("QuantizeLinear", (normal(3, 4), *GRID), {}),
    ("DequantizeLinear", X, {}),
]


@pytest.mark.parametrize(("name", "inputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_the_operators_that_the_quantiser_writes(name, inputs, attributes):
    constant = range(1, len(inputs))
    proto, arrays = one_node(f"com.microsoft.{name}", inputs, constant=constant)
    proto.graph.node[0].attribute.extend(onnx.helper.make_attribute(*each) for each in attributes.items())
    got, (want,) = np.asarray(mt.load_onnx(proto)(*arrays)), reference(proto, *arrays)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    differences = np.abs(got.astype(float) - want)
    assert differences.max() <= 1  # a tie may round either way
    assert differences.mean() < 0.05


@pytest.mark.parametrize("bits", [4, 8])
def test_blocks_with_zero_points_stay_narrow(bits):
    depth, columns, blocks = 250, 64, 4
    weights = integers(columns, blocks, 8 * bits), normal(columns * blocks) / 999, integers(columns, blocks * bits // 8)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": 64}
    proto, arrays = one_node("com.microsoft.MatMulNBits", (normal(3, depth), *weights), constant=(1, 2, 3), **sizes)
    assert assert_agrees(proto, arrays).metadata()["weight_bytes"] < depth * columns * (bits + 1.5) / 8


def test_a_table_and_a_matrix_with_a_zero_point_stay_bytes():
    text = """(int64[n] ids) => (float[n, 64] y) {
        table = DequantizeLinear(t, scale, zero)
        weight = DequantizeLinear(w, scale, zero)
        rows = Gather(table, ids)
        y = MatMul(rows, weight)
    }"""
    proto = model(text, t=integers(100, 32), w=integers(32, 64), scale=np.float32(0.002), zero=np.uint8(40))
    assert assert_agrees(proto, [np.array([3, 99, -1])]).metadata()["weight_bytes"] < 1.2 * 32 * (100 + 64)
