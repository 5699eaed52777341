"""Whole graphs: shape arithmetic over run-time sizes, control flow, functions, and life as a module."""

import copy
import pickle

import numpy as np
import pytest

import monotensor as mt
from tests.draws import normal
from tests.io.onnx.graphs import assert_agrees, assert_same, model, reference

i64 = np.int64
NUMBERS = {"zero": i64(0), "one": i64(1), "two": i64(2), "first": i64([0]), "second": i64([1]), "rest": i64([-1])}


def test_shape_arithmetic_leaves_nothing_to_run():
    text = """(float[batch, seq, 12] x) => (y) {
        shape = Shape(x)
        b = Gather(shape, zero)
        rows = Unsqueeze(b, first)
        s = Slice(shape, second, twos)
        wanted = Concat <axis = 0> (rows, s, twos, rest)
        heads = Reshape(x, wanted)
        count = ReduceProd(shape)
        flat = Reshape(heads, count)
        y = Relu(flat)
    }"""
    fast = assert_agrees(model(text, twos=i64([2]), **NUMBERS), [normal(2, 3, 12)], [normal(1, 7, 12)])
    assert fast.metadata()["launches"] == 1 and "12*batch*seq" in repr(fast)


def test_ranges_masks_and_tables_follow_a_length():
    text = """(float[?, seq] x) => (y, z, n) {
        shape = Shape(x)
        n = Gather(shape, one)
        places = Range(zero, n, one)
        column = Unsqueeze(places, second)
        seen = LessOrEqual(places, column)
        ends = Shape <start = 1> (x)
        sizes = Concat <axis = 0> (twos, rest, ends)
        kept = Equal(sizes, rest)
        wanted = Where(kept, second, sizes)
        y = Expand(seen, wanted)
        positions = Slice(table, first, ends)
        z = Add(x, positions)
    }"""
    proto = model(text, table=normal(9), twos=i64([2]), **NUMBERS)
    fast = assert_agrees(proto, [normal(2, 3)], [normal(1, 9)], [normal(4, 1)])
    with pytest.raises(mt.ShapeError, match="seq <= 9"):
        fast(normal(1, 10))


def test_sizes_pass_through_floats_and_narrow_integers():
    text = """(float[1, 2, h, w] x) => (y, z, r) {
        sizes = Shape <start = 2> (x)
        real = Cast <to = 1> (sizes)
        scaled = Mul(real, factor)
        thirds = Div(scaled, three)
        rounded = Ceil(thirds)
        narrow = Cast <to = 6> (rounded)
        whole = Cast <to = 7> (narrow)
        wanted = Concat <axis = 0> (leading, whole)
        y = Resize <mode = "linear"> (x, , , wanted)
        odd = Mod(sizes, two)
        less = Sub(one, sizes)
        halves = Div(less, two)
        negated = Neg(halves)
        pads = Concat <axis = 0> (odd, negated)
        z = Pad(x, pads, , axes)
        r = Sqrt(thirds)
    }"""
    proto = model(text, factor=np.float32(2.5), three=np.float32(3), leading=i64([1, 2]), axes=i64([2, 3]), **NUMBERS)
    assert_agrees(proto, [normal(1, 2, 6, 7)], [normal(1, 2, 1, 10)])


def test_windows_follow_run_time_sizes():
    text = """(float[n, 2, h, w] x) => (y) {
        a = Conv <auto_pad = "SAME_UPPER", strides = [2, 1]> (x, weight)
        y = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (a)
    }"""
    assert_agrees(model(text, weight=normal(3, 2, 3, 3)), [normal(1, 2, 9, 8)], [normal(2, 2, 6, 3)])


def test_a_size_may_be_the_difference_of_two_others():
    text = """(float[2, past, 8] cache, float[2, fresh, 8] new, float[total, 1] gain) => (y, present) {
        present = Concat <axis = 1> (cache, new)
        y = Mul(present, gain)
    }"""
    calls = [[normal(2, past, 8), normal(2, 2, 8), normal(past + 2, 1)] for past in (0, 3)]
    for name in ("fresh", "past", "total"):  # the trace solves for the last name
        assert_agrees(model(text.replace(name, "z")), *calls)


RESHAPE = "(float[n] x, int64[2] shape) => (y) { twice = Add(shape, shape) y = Reshape(x, twice) }"


def test_a_shape_from_data_runs_eagerly_and_names_the_input_to_fix():
    module = mt.load_onnx(model(RESHAPE))
    assert module(normal(8), [1, 2]).shape == (2, 4)
    with pytest.raises(mt.TraceError, match=r"Reshape that gives 'y'.*input shape.*--const shape=VALUE"):
        mt.specialize(module)
    assert mt.specialize(mt.load_onnx(model(RESHAPE), const={"shape": [1, 2]}))(normal(8)).shape == (2, 4)


BRANCH = """(float[n] x, int64 mode) => (y) {
    up = Greater(mode, zero)
    y = If(up) <then_branch = a () => (r) { r = Mul(x, weight) }, else_branch = b () => (r) { r = %s }>
}"""


def test_a_branch_is_taken_at_run_time():
    proto = model(BRANCH % "Neg(x)", weight=normal(1), **NUMBERS)
    assert_agrees(proto, [normal(3), i64(1)], [normal(5), i64(0)])


def test_branches_of_two_shapes_need_a_constant():
    proto = model(BRANCH % "Unsqueeze(x, first)", weight=normal(1), **NUMBERS)
    with pytest.raises(mt.TraceError, match="--const mode=VALUE"):
        mt.specialize(mt.load_onnx(proto))
    assert mt.specialize(mt.load_onnx(proto, const={"mode": 0}))(normal(3)).shape == (1, 3)


def test_a_branch_on_a_size_is_decided_by_its_bounds():
    text = """(float[n, 2] x) => (y) {
        shape = Shape(x)
        n = Gather(shape, zero)
        single = Equal(n, one)
        y = If(single) <then_branch = a () => (r) { r = Squeeze(x, first) }, else_branch = b () => (r) { r = Neg(x) }>
    }"""
    proto = model(text, **NUMBERS)
    assert_agrees(proto, [normal(2, 2)], [normal(5, 2)], dims={"n": mt.Dim("n", min=2)})
    assert_agrees(proto, [normal(1, 2)], dims={"n": 1})
    with pytest.raises(mt.TraceError, match="--dim"):
        mt.specialize(mt.load_onnx(proto))


def test_a_counted_loop_is_native():
    text = """(float[n, 3] x) => (last, all) {
        shape = Shape(x)
        n = Gather(shape, zero)
        last, all = Loop(n, yes, start) <body = step (int64 i, bool go, float[3] h) => (bool again, new, out) {
            row = Gather(x, i)
            mixed = MatMul(h, weight)
            new = Add(mixed, row)
            out = Tanh(new)
            again = Identity(go)
        }>
    }"""
    proto = model(text, yes=True, start=normal(3), weight=normal(3, 3) / 2, **NUMBERS)
    fast = assert_agrees(proto, [normal(1, 3)], [normal(9, 3)])
    assert "scan(" in fast.explain("graph")


def test_a_loop_may_have_no_steps():
    text = """(float[2] x, int64 n) => (last, all) {
        last, all = Loop(n, , x) <body = step (int64 i, bool go, float[2] h) => (bool go, new, new) { new = Neg(h) }>
    }"""
    for last, stacked in (mt.load_onnx(model(text))([1, 2], 0), mt.load_onnx(model(text), const={"n": -1})([1, 2])):
        assert last.tolist() == [1, 2] and stacked.shape == (0, 2)


def test_a_loop_stops_on_its_condition_or_its_count():
    text = """(float x, int64 most) => (y) {
        y = Loop(most, yes, x) <body = step (int64 i, bool go, float v) => (bool again, float new) {
            new = Add(v, v)
            again = Less(new, limit)
        }>
    }"""
    calls = [[np.float32(x), i64(most)] for x, most in ((1, 100), (1, 3), (500, 9), (1, 0))]
    assert_agrees(model(text, yes=True, limit=np.float32(100)), *calls)


def doubling(count, condition):
    return model(f"""(float x) => (y) {{
        y = Loop({count}, "", x) <body = step (int64 i, bool go, float v) => (bool again, float new) {{
            new = Add(v, v)
            again = {condition}
        }}>
    }}""", most=i64(10), limit=np.float32(100))  # fmt: skip


@pytest.mark.parametrize("count", ["most", '""'])
def test_a_loop_without_a_first_condition_still_stops_on_that_of_its_body(count):
    assert_agrees(doubling(count, "Less(new, limit)"), [np.float32(20)], [np.float32(0.001)])


def test_a_loop_that_never_ends_is_refused():
    with pytest.raises(mt.FormatError, match="would never end"):
        mt.specialize(mt.load_onnx(doubling('""', "Identity(go)")))


def test_a_loop_whose_shapes_grow_is_unrolled():
    text = """(float[n] x) => (y) {
        y = Loop(two, , x) <body = step (int64 i, bool go, float[?] v) => (bool again, float[?] new) {
            new = Concat <axis = 0> (v, x)
            again = Identity(go)
        }>
    }"""
    assert_agrees(model(text, **NUMBERS), [normal(2)], [normal(5)])


def test_a_scan_has_axes_and_directions():
    text = """(float[2] h, float[2, n] x) => (last, all) {
        last, all = Scan(h, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
            body = step (float[2] a, float[2] b) => (float[2] new, float[2] out) { new = Sub(b, a) out = Abs(new) }>
    }"""
    assert_agrees(model(text), [normal(2), normal(2, 5)], [normal(2), normal(2, 1)])


def test_functions_nest_pass_attributes_and_have_their_own_opset():
    functions = """
        <domain: "local", opset_import: ["" : 11]>
        Inner <slope: float = 0.5> (x, low) => (y) {
            leaky = LeakyRelu <alpha: float = @slope> (x)
            bounded = Clip(leaky, low)
            y = Softmax(bounded)
        }
        <domain: "local", opset_import: ["" : 20, "local" : 1]>
        Outer <steep> (x) => (y) { y = local.Inner <slope: float = @steep> (x) }
    """
    text = "(float[n, 2, 3] x) => (a, b) { a = local.Outer <steep = 3.0> (x) b = local.Inner(x, low) }"
    x = normal(4, 2, 3)
    expected = [np.exp(np.where(x > 0, x, 3 * x)), np.exp(np.where(x > 0, x, x / 2).clip(-0.25))]
    fast = mt.specialize(mt.load_onnx(model(text, functions=functions, low=np.float32(-0.25))))
    assert_same(fast(x), [each / each.sum((1, 2), keepdims=True) for each in expected])


@pytest.fixture
def network():
    text = """(float[batch, 2, 3, 3] x) => (y) {
        large = Resize(x, , scales)
        normed = BatchNormalization(large, gain, shift, mean, var)
        flat = Flatten(normed)
        scores = Gemm <transB = 1> (flat, weight, bias)
        y = Mul(scores, half)
    }"""
    statistics = dict(zip(("gain", "shift", "mean", "var"), abs(normal(4, 2)) + 0.5, strict=True))
    weights = {"weight": normal(1, 72), "bias": normal(1), "half": np.float32(0.5), "scales": np.float32([1, 1, 2, 2])}
    return model(text, **statistics, **weights)


def test_float_initialisers_are_parameters_and_train(network):
    module, x = mt.load_onnx(network), normal(5, 2, 3, 3)
    assert set(module.parameters()) == {f"weights.{name}" for name in ("gain", "shift", "weight", "bias")}
    assert set(module.states()) - set(module.parameters()) == {"weights.mean", "weights.var"}
    gradient = mt.grad(lambda x: module(x).sum(), module.parameters())
    for grads in (gradient(mt.tensor(x)), mt.jit(gradient)(x)):
        assert_same(grads["weights.bias"], [np.float32([2.5])])
    before = module(x).sum()
    for name, parameter in module.parameters().items():
        parameter.value -= 1e-4 * mt.tensor(grads[name])
    slope = sum(float(np.square(np.asarray(each)).sum()) for each in grads.values())
    assert float(before - module(x).sum()) == pytest.approx(1e-4 * slope, rel=0.02)
    assert_same(mt.specialize(module)(x), [module(x).numpy()])


def test_it_is_an_ordinary_module(network, tmp_path):
    module, x = mt.load_onnx(network), normal(5, 2, 3, 3)
    expected = reference(network, x)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), mt.jit(module)):
        assert_same(twin(x=x), expected)
    assert_same(mt.vmap(lambda one: module(one[None])[0])(mt.tensor(x)), expected)
    assert_same(mt.specialize(mt.nn.Sequential(module, mt.nn.Tanh()), x)(x), [np.tanh(expected[0])])
    module.weights["bias"].value += 2
    mt.save(tmp_path / "tuned.safetensors", module)
    mt.load(tmp_path / "tuned.safetensors", fresh := mt.load_onnx(network))
    assert_same(fresh(x), [expected[0] + 1])
    assert "x: Spec((batch, 2, 3, 3), 'float32')" in repr(module)


@pytest.mark.parametrize(("call", "message"), [
    (lambda m: m(), "is missing 'x'"),
    (lambda m: m(normal(1, 2, 3, 3), z=1), "has no 'z'"),
    (lambda m: m(normal(1, 2, 3, 3).astype(float)), "x must be float32, not float64"),
    (lambda m: m(mt.zeros((1, 2, 3, 3), "int64")), "x must be float32, not int64"),
    (lambda m: m(normal(1, 2, 3, 4)), r"x must have shape \(batch, 2, 3, 3\)"),
    (lambda m: mt.specialize(m, normal(1), normal(1)), "got 2 specs"),
])  # fmt: skip
def test_a_wrong_call_is_explained(network, call, message):
    with pytest.raises(mt.Error, match=message):
        call(mt.load_onnx(network))


def test_an_input_may_have_any_name():
    module = mt.load_onnx(model("(float[2] self, float[2] module) => (y) { y = Sub(self, module) }"))
    for run in (module, mt.specialize(module), mt.jit(module)):
        assert_same(run(module=normal(2), **{"self": 3 * normal(2)}), [2 * normal(2)])


def test_a_fixed_size_can_be_freed():
    proto = model("(float[1, 3] x) => (y) { y = Neg(x) }")
    fast = mt.specialize(mt.load_onnx(proto, inputs={"x": mt.Spec(("batch", 3))}))
    assert_same(fast(normal(4, 3)), [-normal(4, 3)])


@pytest.mark.parametrize(("code", "name"), [(10, "float16"), (16, "bfloat16")])
def test_a_cast_to_16_bits_rounds(code, name):
    x = np.concatenate([normal(4000) * 10.0 ** np.linspace(-9, 6, 4000), [np.nan, np.inf, -0.0, 65519, 65520, 2049]])
    module = mt.load_onnx(model(f"(float[n] x) => (y) {{ h = Cast <to = {code}> (x) y = Cast <to = 1> (h) }}"))
    with np.errstate(over="ignore"):
        x, expected = x.astype(np.float32), x.astype(np.float32).astype(name).astype(np.float32)
    for run in (module, mt.specialize(module)):
        np.testing.assert_array_equal(run(x), expected)
    assert mt.grad(lambda x: module(x).sum())(mt.tensor([0.1, -3.0])).tolist() == [1, 1]


def test_it_runs_and_specialises_on_every_backend(network, backend):
    module, x = mt.load_onnx(network).to(backend), normal(5, 2, 3, 3)
    y = module(x)
    assert y.backend.name == mt.get_backend(backend).name
    assert_same(y, reference(network, x))
    assert_same(mt.specialize(module, backend=backend)(x), reference(network, x))
