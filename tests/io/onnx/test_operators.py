"""What the node tests leave out, against ONNX Runtime: older opsets, rarer options, and its own operators."""

import numpy as np
import pytest

import monotensor as mt
from tests.draws import normal
from tests.io.onnx.graphs import assert_same, one_node, reference

MS = "com.microsoft."
f32, i32, i64 = np.float32, np.int32, np.int64
IMAGE, TEXT, VECTOR = normal(2, 4, 7, 6), normal(2, 5, 16), normal(16)
KEYS, PAST = normal(2, 5, 16, seed=1), normal(2, 2, 3, 8)
MASK, SCORES = i32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]), normal(2, 2, 5, 5)
BYTES = np.random.default_rng(0).integers(0, 256, 4096).astype(np.uint8)
ANGLES = np.cos(normal(12, 8)), np.sin(normal(12, 8))


def recurrent(kind, gates, *others, directions=2, **attributes):
    weights = [normal(directions, gates * 3, n) for n in (4, 3)] + [normal(directions, gates * 6)]
    attributes.setdefault("direction", "bidirectional")
    return one_node(kind, [normal(5, 2, 4), *weights, *others], 2 + (gates == 4), hidden_size=3, **attributes)


def resize(scales, x=IMAGE, **attributes):
    return one_node("Resize", [x, None, f32(scales)], constant=[2], **attributes)


def grouped(queries, past, last, total, *others, packed=False, **attributes):
    q, k, v = (normal(len(last), queries, n, seed=seed) for seed, n in enumerate((64, 32, 32)))
    cache = [normal(len(last), 2, past, 16, seed=seed) if past else None for seed in (1, 2)]
    inputs = [*([np.concatenate([q, k, v], 2), None, None] if packed else [q, k, v]), *cache, i32(last), i32(total)]
    return one_node(
        MS + "GroupQueryAttention", [*inputs, *others], 3, constant=[6], num_heads=4, kv_num_heads=2, **attributes
    )


def packed_matmul(bits, zeros):
    inputs = [normal(3, 40), BYTES[: 6 * 3 * 2 * bits].reshape(6, 3, 2 * bits), normal(6, 3) / 8, zeros]
    return one_node(MS + "MatMulNBits", inputs, constant=[1, 2], K=40, N=6, block_size=16, bits=bits)


CASES = {
    "softmax 11 flattens": one_node("Softmax", [IMAGE], opset=11, axis=2),
    "log softmax 7": one_node("LogSoftmax", [IMAGE], opset=7),
    "hardmax 11": one_node("Hardmax", [IMAGE], opset=11, axis=-2),
    "clip 7": one_node("Clip", [IMAGE], opset=7, min=-0.5),
    "pad 7": one_node("Pad", [IMAGE], opset=7, pads=[0, 0, 1, -2, 0, 0, 2, 1], value=1.5),
    "pad reflects what is left": one_node(
        "Pad", [IMAGE, i64([0, 0, -2, 1, 0, 0, 3, -1])], constant=[1], mode="reflect"
    ),
    "slice 7": one_node("Slice", [IMAGE], opset=7, starts=[1, -3], ends=[1000, -1], axes=[1, 3]),
    "slice back from before the start": one_node(
        "Slice", [IMAGE, *i64([[-9], [-99], [2], [-1]])], constant=[1, 2, 3, 4]
    ),
    "split 7": one_node("Split", [IMAGE], 2, opset=7, axis=2, split=[3, 4]),
    "squeeze 7": one_node("Squeeze", [IMAGE[:1, :, :1]], opset=7, axes=[2]),
    "unsqueeze 11": one_node("Unsqueeze", [IMAGE], opset=11, axes=[-1, 1]),
    "sum 11": one_node("ReduceSum", [IMAGE], opset=11, axes=[1, -1], keepdims=0),
    "integer mean": one_node("ReduceMean", [i32([[-7, 2], [7, 2]])], opset=13, axes=[1]),
    "top k 7": one_node("TopK", [IMAGE], 2, opset=7, k=2, axis=2),
    "dropout 7": one_node("Dropout", [IMAGE], opset=7, ratio=0.3),
    "batch norm 7 by element": one_node("BatchNormalization", [TEXT, *abs(normal(4, 5, 16))], opset=7, spatial=0),
    "upsample 7": one_node("Upsample", [IMAGE], opset=7, scales=[1.0, 1.0, 1.5, 2.0], mode="linear"),
    "upsample 9": one_node("Upsample", [IMAGE, f32([1, 1, 2, 3])], opset=9, constant=[1]),
    "resize 10": one_node("Resize", [IMAGE, f32([1, 1, 0.6, 1.5])], opset=10, constant=[1]),
    "resize 11 with empty scales": one_node(
        "Resize", [IMAGE, f32([]), f32([]), i64([2, 4, 5, 9])], opset=11, constant=[1, 2, 3]
    ),
    "resize by whole factors": resize([1, 1, 2, 3], mode="linear"),
    "resize to copies": resize([1, 1, 3, 2]),
    "resize rounding down": resize([1, 1, 2, 2], nearest_mode="floor"),
    "resize channels last": resize([1, 2, 2, 1], mode="linear", coordinate_transformation_mode="pytorch_half_pixel"),
    "roi align 10": one_node(
        "RoiAlign",
        [IMAGE, f32([[0, 1, 4.5, 9], [2, 2, 2, 3]]), i64([1, 0])],
        opset=10,
        constant=[1],
        output_height=2,
        output_width=3,
    ),
    "conv same": one_node("Conv", [IMAGE, normal(6, 2, 2, 3)], group=2, strides=[2, 2], auto_pad="SAME_LOWER"),
    "transposed conv same": one_node(
        "ConvTranspose", [IMAGE, normal(4, 2, 3, 4)], strides=[2, 3], auto_pad="SAME_UPPER"
    ),
    "uneven pool": one_node(
        "AveragePool", [IMAGE], kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 0, 2], ceil_mode=1, count_include_pad=1
    ),
    "dilated pool": one_node("AveragePool", [IMAGE], kernel_shape=[2, 3], dilations=[3, 2], pads=[1, 1, 1, 2]),
    "pool indices by column": one_node("MaxPool", [IMAGE], 2, kernel_shape=[2, 3], storage_order=1),
    "rnn": recurrent("RNN", 1, i32([5, 3]), activations=["LeakyRelu", "Softsign"], activation_alpha=[0.2]),
    "gru": recurrent("GRU", 3, i32([2, 5]), normal(2, 2, 3), clip=0.7),
    "gru resets last": recurrent("GRU", 3, directions=1, direction="reverse", linear_before_reset=1),
    "lstm": recurrent("LSTM", 4, None, normal(2, 2, 3), normal(2, 2, 3, seed=1)),
    "lstm with all": recurrent("LSTM", 4, i32([4, 1]), None, None, normal(2, 9), clip=0.9),
    "lstm coupled": recurrent("LSTM", 4, input_forget=1),
    "simplified norm": one_node("SimplifiedLayerNormalization", [TEXT, VECTOR], epsilon=0.1),
    "gelu": one_node(MS + "Gelu", [TEXT]),
    "bias gelu": one_node(MS + "BiasGelu", [TEXT, VECTOR]),
    "fast gelu": one_node(MS + "FastGelu", [TEXT, VECTOR]),
    "quick gelu": one_node(MS + "QuickGelu", [TEXT]),
    "skip norm": one_node(MS + "SkipLayerNormalization", [TEXT, KEYS, *normal(3, 16)], ["y", "", "", "sum"]),
    "skip rms": one_node(MS + "SkipSimplifiedLayerNormalization", [TEXT, KEYS, VECTOR], ["y", "", "", "sum"]),
    "embed": one_node(
        MS + "EmbedLayerNormalization", [MASK * 3, 1 - MASK, *normal(3, 6, 16), VECTOR, -VECTOR, MASK], 3
    ),
    "fused matmul": one_node(MS + "FusedMatMul", [TEXT, KEYS], alpha=0.5, transB=1),
    "fused matmul of batches": one_node(MS + "FusedMatMul", [normal(3, 2, 5), TEXT], transBatchA=1),
    "fused gemm": one_node(
        MS + "FusedGemm", [TEXT[0], KEYS[0]], transB=1, activation="LeakyRelu", activation_alpha=0.3
    ),
    "fused conv": one_node(
        MS + "FusedConv", [IMAGE, normal(4, 4, 1, 1), normal(4), IMAGE], activation="Clip", activation_params=[0.0, 2.0]
    ),
    "dynamic matmul": one_node(
        MS + "DynamicQuantizeMatMul", [TEXT, BYTES[:48].reshape(16, 3), f32(0.01), np.uint8(120), normal(3)]
    ),
    "deep bytes": one_node(
        "MatMulInteger", [255 - BYTES[:1400].reshape(2, 700) % 2, 255 - BYTES[:2100].reshape(700, 3) % 2]
    ),
    "4 bits": packed_matmul(4, None),
    "4 bits with zeros": packed_matmul(4, BYTES[:12].reshape(6, 2)),
    "8 bits": packed_matmul(8, BYTES[:18].reshape(6, 3)),
    "attention by lengths": one_node(MS + "Attention", [TEXT, normal(16, 48), normal(48), i32([3, 5])], num_heads=2),
    "attention by ends and starts": one_node(
        MS + "Attention", [TEXT, normal(16, 48), normal(48), i32([4, 5, 1, 0])], num_heads=2
    ),
    "attention of uneven widths": one_node(
        MS + "Attention",
        [TEXT, normal(16, 24), normal(24), MASK, None, SCORES],
        num_heads=2,
        qkv_hidden_sizes=[6, 6, 12],
    ),
    "attention with a past": one_node(
        MS + "Attention",
        [TEXT, normal(16, 48), normal(48), None, np.stack([PAST, -PAST])],
        2,
        num_heads=2,
        unidirectional=1,
    ),
    "heads": one_node(MS + "MultiHeadAttention", [TEXT, KEYS, -KEYS, normal(48), MASK, SCORES], num_heads=2, scale=0.2),
    "heads across": one_node(MS + "MultiHeadAttention", [TEXT, PAST, -PAST], num_heads=2),
    "heads with a past": one_node(
        MS + "MultiHeadAttention", [TEXT, KEYS, -KEYS, None, None, None, PAST, -PAST], 3, num_heads=2, unidirectional=1
    ),
    "grouped prompt": grouped(5, 0, [4, 4], 5),
    "grouped step": grouped(1, 4, [4, 4], 5, *ANGLES, do_rotary=1, packed=True),
    "grouped chunk in a window": grouped(3, 4, [6], 7, *ANGLES, do_rotary=1, rotary_interleaved=1, local_window_size=3),
    "grouped capped": grouped(2, 4, [5], 6, softcap=2.0),
    "rotary": one_node(MS + "RotaryEmbedding", [normal(2, 5, 32), i64([3]), *ANGLES]),
    "rotary in part": one_node(
        MS + "RotaryEmbedding",
        [normal(2, 2, 5, 24), i64(MASK), *ANGLES],
        num_heads=2,
        rotary_embedding_dim=16,
        interleaved=1,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_eager(name):
    proto, arrays = CASES[name]
    assert_same(mt.load_onnx(proto)(*arrays), reference(proto, *arrays))


@pytest.mark.parametrize("part", range(2))
def test_specialised(part):
    names = list(CASES)[part::2]
    modules, inputs = ({name: CASES[name][at] for name in names} for at in (0, 1))
    modules = {name: mt.load_onnx(proto) for name, proto in modules.items()}
    results = mt.specialize(lambda given: {name: modules[name](*given[name]) for name in names}, inputs)(inputs)
    for name in names:
        assert_same(results[name], reference(CASES[name][0], *inputs[name]), name)


def test_the_operators_that_onnx_runtime_has_only_for_gpus():
    def run(kind, *arrays):
        return mt.load_onnx(one_node(MS + kind, arrays)[0])(*arrays)

    def gelu(x, kind="Gelu"):
        return reference(one_node(MS + kind, [x])[0], x)[0]

    assert_same(run("BiasAdd", TEXT, VECTOR, KEYS), [TEXT + VECTOR + KEYS])
    assert_same(run("BiasSplitGelu", TEXT, VECTOR), [(TEXT + VECTOR)[..., :8] * gelu((TEXT + VECTOR)[..., 8:].copy())])
    assert_same(run("GemmFastGelu", TEXT, KEYS[0].T), [gelu(TEXT @ KEYS[0].T, "FastGelu")])


@pytest.mark.parametrize(("kind", "attributes", "mean", "deviation"), [
    ("RandomNormalLike", {"mean": 2.0, "scale": 3.0}, 2, 3),
    ("RandomUniformLike", {"low": 1.0, "high": 4.0}, 2.5, 0.866),
    ("Bernoulli", {}, 0.25, 0.433),
    ("Multinomial", {"sample_size": 50}, 49.5, 28.87),
])  # fmt: skip
def test_draws_have_the_right_moments_and_advance(kind, attributes, mean, deviation):
    proto, arrays = one_node(kind, [np.full((400, 100), 0.25, f32)], **attributes)
    fast = mt.specialize(mt.load_onnx(proto))
    first, second = fast(*arrays), fast(*arrays)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), rel=0.03)
    assert not np.array_equal(first, second)


def test_dropout_in_training_scales_what_it_keeps():
    proto, arrays = one_node("Dropout", [np.ones(10000, f32), f32(0.75), True], 2, constant=[1, 2])
    y, kept = (x.numpy() for x in mt.load_onnx(proto)(*arrays))
    assert np.array_equal(y, kept * 4) and kept.mean() == pytest.approx(0.25, abs=0.02)
