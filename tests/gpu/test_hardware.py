"""What real hardware needs of a shader, and a software adapter would let pass."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import monotensor as mt
from monotensor.codegen.wgsl.target import target_for
from monotensor.codegen.wgsl.values import Speller
from monotensor.runtime.gpu.device import GUARANTEED
from tests.gpu.test_schedules import agree, whole_numbers
from tests.gpus import PORTABLE, gpu


def shaders(fast):
    return [shader["code"] for shader in fast._build.program.code["shaders"]]


def workgroup_bytes(code):
    arrays = re.findall(r"var<workgroup> \w+: array<(vec4<)?\w(32|64)>?, (\d+)>", code)
    return sum((4 if vector else 1) * int(bits) // 8 * int(length) for vector, bits, length in arrays)


def test_folds_of_many_types_share_their_workgroup_memory():
    def function(x):
        tops = [x.astype(dtype).max(0) for dtype in ("int32", "uint32", "int16", "uint8", "int8")]
        return [sum(tops, x.sum(0) + (x > 2).any(0))]

    x = whole_numbers(512, 64)
    agree(gpu(PORTABLE), function, x)
    (code,) = shaders(mt.specialize(function, x, backend=gpu(PORTABLE)))
    assert workgroup_bytes(code) == 4096


def test_attention_in_float64_keeps_to_the_guaranteed_workgroup_memory(tmp_path):
    q = whole_numbers(9, 20, dtype="float64") / 4
    fast = mt.specialize(lambda q: mt.attention(q, q, q), q, backend=gpu())
    assert_allclose(fast(q), mt.attention(*[mt.tensor(q)] * 3), atol=1e-12)
    fast.save(tmp_path, "wide")
    assert 0 < workgroup_bytes((tmp_path / "wide" / "code.json").read_text()) <= 16384


def test_no_barrier_depends_on_what_another_thread_may_write():
    weight = mt.State(whole_numbers(200, 200))

    def step(x, at):
        weight.value = weight.value + x.mT @ x
        return x[at]

    x = whole_numbers(64, 200)
    fast = mt.specialize(step, x, mt.Spec(1, "int64"), backend=gpu())
    (update,) = [code for code in shaders(fast) if "workgroupBarrier" in code]
    assert "var<storage, read> status" in update
    with pytest.raises(IndexError):
        fast(x, [64])
    fast(x, [0])
    assert_array_equal(fast.get_state()["weight"], whole_numbers(200, 200) + x.T @ x)


def test_quotients_are_right_where_the_hardware_multiplies_by_a_reciprocal(monkeypatch):
    def rough(self, operation, a, b, plain=Speller._of_floats):
        if operation != "divide":
            return plain(self, operation, a, b)
        reciprocal = self.sealed(f"1.0 / {b}", b)
        return f"{a} * select({reciprocal}, 0.0, abs({reciprocal}) < 0x1p-126f)"

    monkeypatch.setattr(Speller, "_of_floats", rough)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, 2.0**127, -(2.0**-100)]
    x = np.concatenate([np.arange(1, 101), np.random.default_rng(0).standard_normal(100), edges]).astype("float32")
    a, b = x[:, None], x[None]
    with np.errstate(all="ignore"):
        want = a / b
    got, usual = mt.specialize(lambda a, b: a / b, a, b, backend=gpu())(a, b), ~(abs(want) < 2.0**-79)
    assert_array_equal(got[:-1, :-1][usual[:-1, :-1]], want[:-1, :-1][usual[:-1, :-1]])
    assert_allclose(got, want, rtol=3e-7, atol=2.0**-126)


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ("int32", "int64"),
        *[
            pytest.param(*pair.split(), marks=pytest.mark.full)
            for pair in ("uint32 int64", "uint32 uint64", "int32 uint64", "int8 int64", "bool int64", "int16 int32")
        ],
    ],
)
def test_widened_integers_with_constants(narrow, wide):
    names = "less less_equal greater equal not_equal minimum maximum subtract multiply floor_divide remainder"
    low, high = np.iinfo(wide).min, np.iinfo(wide).max
    numbers = [n for n in (0, 1, -1, 16, -7, 2**31 - 1, 2**32 + 5, -(2**40)) if low <= n <= high]

    def function(x):
        y = x.astype(wide)
        return [getattr(mt, name)(*pair) for name in names.split() for n in numbers for pair in ((y, n), (n, y))]

    x = np.array([0, 1, -1, 5, 16, 20, -7, -40, 2**31 - 1, -(2**31)]).astype(narrow)
    got = mt.specialize(function, mt.Spec(("n",), narrow), backend=gpu())(x)
    for number, (ours, expected) in enumerate(zip(got, function(mt.tensor(x)), strict=True)):
        assert_array_equal(ours, expected, f"{names.split()[number // (2 * len(numbers))]}, result {number}")


def test_metal_keeps_some_bindings_for_itself():
    limits = GUARANTEED | {"max-storage-buffers-per-shader-stage": 31}
    assert target_for("Apple", [], limits, 16, False).storage_buffers <= 28


def test_a_few_rows_read_a_large_matrix_along_its_rows():
    fast = mt.specialize(lambda x, w: x @ w, mt.Spec((2, 512)), mt.Spec((512, 512)), backend=gpu())
    assert "b2: array<vec4<f32>>" in shaders(fast)[0]


def test_one_query_shares_its_keys_among_many_workgroups():
    def function(q, k, length):
        return [mt.attention(q, k, k, causal=True, kv_length=length)]

    q, k = whole_numbers(3, 1, 1, 16) / 4, whole_numbers(3, 1, 4096, 16) / 4
    k[:, :, 3000:] = np.nan
    agree(gpu(), function, q, k, np.array([[0], [1], [3000]]), tolerance=1e-5)
    agree(gpu(), function, 40 * q, k, np.array([[64], [1025], [3001]]), tolerance=1e-5)
    fast = mt.specialize(function, q, k, mt.Spec((3, 1), "int64"), backend=gpu())
    assert max(each.tasks for each in fast._build.dispatches(0, {})) >= 32
    with pytest.raises(IndexError):
        fast(q, k, [[0], [1], [4097]])


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_transpose_goes_in_patches_whatever_its_edges(symbolic):
    def function(a, b, c):
        return a.T + 1, b.permute(2, 0, 1) * 2, c.T.astype("int8")

    arrays = whole_numbers(36, 21), whole_numbers(3, 11, 16), whole_numbers(259, 301)
    agree(gpu(), function, *arrays, symbolic=symbolic)
    fast = mt.specialize(lambda x: x.T + 1, mt.Spec((1024, 9)), backend=gpu())
    assert [each.tasks for each in fast._build.dispatches(0, {})] == [16]  # 9 rows are two patches of 8


def test_rounding_and_what_is_built_on_it_are_exact_in_float64():
    sizes = np.array(
        [0, 0.25, 0.5 - 2**-54, 0.5, 1.5, 2.5, 255.5, 2**31 + 0.75, 2**40 + 0.5, 2**52 - 0.5, 2**52 + 1, np.inf]
    )
    x = np.concatenate([sizes, -sizes])
    for name in ("round", "trunc", "floor", "ceil"):
        assert getattr(mt, name)(mt.tensor(x, backend=gpu())).numpy().tobytes() == getattr(np, name)(x).tobytes(), name
    odd = mt.tensor(np.array([1e10 + 1, 2**52 + 1]), backend=gpu())
    assert (odd % 200).numpy().tolist() == [1, 97]
    assert ((-1.0) ** odd).numpy().tolist() == [-1, -1]
