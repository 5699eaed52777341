"""Files as they come: with external data, damaged, or asking for what is not supported."""

import contextlib
import subprocess
import sys

import numpy as np
import onnx
import pytest

import monotensor as mt
from monotensor.transforms.tracing import trace
from tests.draws import normal
from tests.io.onnx.graphs import assert_same, model

X, WEIGHT = normal(2, 40), normal(40, 30)


def product():
    return model("(float[n, 40] x) => (y) { y = MatMul(x, weight) }", weight=WEIGHT)


@pytest.fixture
def saved(tmp_path):
    """Saves the model in a folder of its own, with its data at a location. A copy of the data lies outside."""
    (folder := tmp_path / "model").mkdir()
    for place in (folder, tmp_path):
        (place / "data").write_bytes(b"head" + WEIGHT.tobytes())

    def save(location, offset="4", **entries):
        proto = product()
        (weight,) = proto.graph.initializer
        weight.ClearField("raw_data")
        weight.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": location, "offset": offset, **entries}.items():
            weight.external_data.add(key=key, value=value)
        (folder / "model.onnx").write_bytes(proto.SerializeToString())
        return folder / "model.onnx"

    return save


def test_external_data_is_read_from_beside_the_model(saved):
    for path in (saved("data"), str(saved("./data", length="4800"))):
        assert_same(mt.load_onnx(path)(X), [X @ WEIGHT])


def test_a_model_may_be_bytes_unless_it_has_external_data(saved):
    assert_same(mt.load_onnx(product().SerializeToString())(X), [X @ WEIGHT])
    with pytest.raises(mt.FormatError, match="pass the model's path"):
        mt.load_onnx(saved("data").read_bytes())


def test_a_download_cache_links_both_files_into_one_folder(saved, tmp_path):
    blob = saved("weights.bin")
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "weights.bin").symlink_to(blob.with_name("data"))
    assert_same(mt.load_onnx(snapshot / "model.onnx")(X), [X @ WEIGHT])


def test_external_data_stays_inside_the_folder(saved, tmp_path):
    (tmp_path / "model" / "link").symlink_to(tmp_path / "data")
    (tmp_path / "model" / "up").symlink_to(tmp_path)
    for location in ("../data", "..\\data", str(tmp_path / "data"), "link", "up/data"):
        with pytest.raises(mt.FormatError, match="outside the model's folder"):
            mt.load_onnx(saved(location))


@pytest.mark.parametrize(("location", "entries", "message"), [
    ("absent", {}, "is missing; keep that file beside model.onnx"),
    ("", {}, "is missing"),
    ("data", {"length": "9999"}, "may be truncated"),
    ("data", {"offset": "8"}, "is damaged"),
    ("data", {"offset": "-4"}, "not a whole number"),
    ("data", {"offset": "9" * 5000}, "cannot be read"),
    ("loop", {}, "cannot be read|is missing"),
    pytest.param("long" * 100, {}, "cannot be read|is missing", id="long"),
])  # fmt: skip
def test_bad_external_data_is_explained(saved, tmp_path, location, entries, message):
    (tmp_path / "model" / "loop").symlink_to("loop")
    with pytest.raises(mt.FormatError, match=message):
        mt.load_onnx(saved(location, **entries))


@pytest.mark.parametrize(("content", "message"), [
    (b"", "no graph"),
    (product().SerializeToString()[:900], "truncated"),
    (b"PK\x03\x04 a checkpoint", "not an ONNX file"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
])  # fmt: skip
def test_another_file_is_a_format_error(tmp_path, content, message):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(mt.FormatError, match=message):
        mt.load_onnx(path)


def test_a_damaged_byte_gives_only_our_errors(tmp_path):
    text = """(float[n, 1, 4] x) => (y) {
        a = Conv <pads = [1, 1], strides = [1]> (x, w)
        b = Transpose <perm = [0, 2, 1]> (a)
        c = Cast <to = 11> (b)
        d = Pad <mode = "edge"> (c, pads)
        y = If(yes) <then_branch = t () => (r) { r = Softmax <axis = 1> (d) }, else_branch = e () => (r) { r = Neg(d) }>
    }"""
    data = model(text, w=normal(1, 1, 3), pads=np.ones(6, np.int64), yes=True).SerializeToString()
    path, loaded = tmp_path / "model.onnx", 0
    for at, value in np.ndindex(len(data), 3):
        path.write_bytes(data[:at] + bytes([(0, data[at] ^ 1, 255)[value]]) + data[at + 1 :])
        with contextlib.suppress(mt.Error, MemoryError):
            module = mt.load_onnx(path)
            loaded += 1
            trace({"run": (module,)}, mt.get_backend(), False)
    assert 0 < loaded < 3 * len(data)


@pytest.mark.parametrize(("body", "message"), [
    ("y = Add(x, other)", "nothing in it gives 'other'"),
    ("a = Neg(y) y = Neg(a)", "depends on itself"),
    ("y = Neg(x) y = Abs(x)", "two nodes give 'y'"),
    ("y = Add(x)", "has 1 inputs, but needs 2"),
    ("y = Concat(x, x)", "needs the attribute axis"),
    ("y = Elu <alpha = 1> (x)", "needs the attribute alpha, of type float"),
    ("y = Attention(x, x, x)", "does not exist in opset 20"),
    ("x = Constant <value_int = 1> () y = Neg(x)", "the input 'x' has the name of"),
    ("y = com.microsoft.FusedConv <activation = 1> (x, x)", "attributes that do not fit"),
    ("y = local.Odd <dtype = [1, 2]> (x)", "the operator local.Odd"),
    ("s = SequenceConstruct(x) y = Shape(s)", "the Shape that gives 'y'"),
])  # fmt: skip
def test_a_malformed_graph_is_a_format_error(body, message):
    with pytest.raises(mt.FormatError, match=message):
        mt.load_onnx(model(f"(float[2] x) => (y) {{ {body} }}"))([1, 2])


def test_nodes_may_come_in_any_order_and_unused_ones_do_not_matter():
    module = mt.load_onnx(model("(float[2] x) => (y) { y = Neg(a) unused = local.Odd(x) a = Abs(x) }"))
    assert module([1, -2]).tolist() == [-1, -2]


def test_all_that_is_unsupported_is_listed_at_once():
    text = """(float[2] x, string[1] words, bool c) => (y, t) {
        [first] a = local.Odd(x)
        [second] b = local.Odd(a)
        [narrowing] d = Cast <to = 17> (b)
        [padding] e = Pad <mode = "mirror"> (d, x)
        [packed] f = com.microsoft.Attention <num_heads = 1, novelty = 1> (e, x, x, x, x, x, x)
        y = If(c) <then_branch = t () => (r) { [inner] r = ImageDecoder(f) }, else_branch = e () => (r) { r = Neg(f) }>
        [fused] g = com.microsoft.FusedConv <activation = "Odd", novelty = 1> (x, x)
        t = Add(words, g)
    }"""
    with pytest.raises(mt.FormatError) as error:
        mt.load_onnx(model(text))
    assert [line.strip() for line in error.value.message.splitlines()[1:]] == [
        "Pad with mode='mirror', in 'padding'",
        "com.microsoft.Attention with input 6, in 'packed'",
        "com.microsoft.Attention with the attribute novelty, in 'packed'",
        "com.microsoft.FusedConv with the activation 'Odd', in 'fused'",
        "com.microsoft.FusedConv with the attribute novelty, in 'fused'",
        "the element type float8e4m3fn, in 'narrowing'",
        "the element type string, in the input 'words'",
        "the operator ImageDecoder, in 'inner'",
        "the operator local.Odd, in 'first', 'second'",
    ]


@pytest.mark.parametrize(("opset", "message"), [(6, "Add of opset 6"), (99, "opset 99")])
def test_an_opset_out_of_range_is_refused(opset, message):
    with pytest.raises(mt.FormatError, match=message):
        mt.load_onnx(model("(float[2] x) => (y) { y = Add(x, x) }", opset))


def test_functions_that_recurse_or_multiply_are_refused_at_once():
    def function(name, callee):
        return f'<domain: "local"> {name} (x) => (y) {{ a = {callee}(x) y = {callee}(a) }}'

    text = "(float[2] x) => (y) { y = local.F0(x) }"
    with pytest.raises(mt.FormatError, match="call themselves"):
        mt.load_onnx(model(text, functions=function("F0", "local.F0")))
    doubling = [function(f"F{n}", f"local.F{n + 1}" if n < 50 else "Neg") for n in range(51)]
    with pytest.raises(mt.FormatError, match="more than 1,000,000 nodes"):
        mt.load_onnx(model(text, functions=" ".join(doubling)))


def test_sparse_and_narrow_weights_are_widened():
    nibbles = np.array([-8, 7, 3], "int4")
    proto = model("() => (y) { d = DequantizeLinear(q, scale) y = Add(d, s) }", 21, q=nibbles, scale=np.float16(0.5))
    parts = onnx.numpy_helper.from_array(np.float16([10]), "s"), onnx.numpy_helper.from_array(np.int64([2]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [3]))
    assert mt.load_onnx(proto)().tolist() == [-4, 3.5, 11.5]


def test_without_the_extra_the_error_says_how_to_install_it():
    code = (
        "import sys, monotensor as mt; assert 'onnx' not in sys.modules; sys.modules['onnx'] = None; mt.load_onnx('a')"
    )
    assert "monotensor[onnx]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
