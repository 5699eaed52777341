"""`precision=` and `mt.quantize`: the narrow kernels on every target, and what users are told."""

import json
import pickle

import numpy as np
import pytest
from typer.testing import CliRunner

import monotensor as mt
from monotensor import cli, nn
from monotensor.artifacts.deployment import Deployment
from monotensor.artifacts.emulation import EmulatedSession, Emulator, emulator_for
from monotensor.codegen.explain import explain
from monotensor.codegen.target import AVX2, AVX512, NAMED, for_products, with_dots
from monotensor.tensors.quantization import PRECISIONS, dequantized
from tests.artifacts.emulated import EmulatedPath, built, need_programs
from tests.artifacts.programs import imported
from tests.draws import normal
from tests.guard_pages import call_guarded

ERRORS = {"float16": 2e-3, "bfloat16": 2e-2, "int8-weights": 2e-2, "int8": 4e-2, "int4": 0.25}  # of the largest result
BITS = {"float16": 16, "bfloat16": 16, "int8-weights": 8, "int8": 8, "int4": 4}
CHIPS = [
    Deployment("aarch64-linux", "cortex-a76"),
    Deployment("wasm32"),
    Deployment("cortex-m4"),
    *[
        pytest.param(chip, marks=pytest.mark.full)
        for chip in (
            Deployment("aarch64-linux", "cortex-a53"),
            Deployment("armv7-linux"),
            Deployment("riscv64-linux"),
            Deployment("riscv64-linux", None, "+v"),
            Deployment("wasm32", None, "-simd128"),
            Deployment("cortex-m4", "cortex-m0plus"),
        )
    ],
]


def error(got, want):
    return np.abs(got - want).max() / np.abs(want).max()


def byte_product(weight):
    def centred(x):
        return dequantized(x, mt.ones((), "int32"))

    return lambda x: centred(x) @ centred(mt.tensor(weight))


def products():
    """Entry points with an input and the result of each: every format at an odd size, and the extremes of bytes."""
    rng, cases = np.random.default_rng(0), {}
    bytes_ = rng.choice(np.uint8([0, 1, 128, 255]), (7, 70)), rng.choice(np.int8([-128, -1, 127]), (70, 83))
    cases["bytes"] = byte_product(bytes_[1]), bytes_[0], bytes_[0].astype(int) @ bytes_[1]
    cases["pair"] = byte_product(np.int8([[127], [127]]) * np.ones(2, np.int8)), np.uint8([[255, 255]]), [[64770] * 2]
    for name in PRECISIONS:
        layer, x = mt.quantize(nn.Linear(136, 21), name), normal(5 if name != "int4" else 1, 136)
        cases[name.replace("-", "_")] = layer, x, layer(mt.tensor(x)).numpy()
    image, filters = normal(1, 3, 9, 7), mt.quantize(nn.Conv2d(3, 20, 3, padding=1), "int8")
    cases["image"] = filters, image, filters(mt.tensor(image)).numpy()
    return cases


def check(got, want):
    if got.dtype.kind == "i":
        np.testing.assert_array_equal(got, want)
    assert error(got, np.asarray(want)) < 1e-5


def test_narrow_products_agree_with_eager(compiled_path, checked_scratch):
    for function, x, want in products().values():
        spec = mt.Spec(("n", *x.shape[1:]), x.dtype) if compiled_path.symbolic else x
        fast = compiled_path.prepare(lambda x, function=function: [function(x)], spec)
        check(*fast(x), want)
        if not compiled_path.gpu:
            call_guarded(fast, [x], fast(x))


@pytest.mark.parametrize("chip", CHIPS, ids=str)
def test_narrow_products_on_other_chips(chip):
    cases = products()
    session = EmulatedSession(EmulatedPath(chip).emulator({f"of_{name}": case[:2] for name, case in cases.items()}))
    for name, (_, x, want) in cases.items():
        check(getattr(session, f"of_{name}")(x), want)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("rows", [1, 3, 13])
def test_weights_large_enough_to_stream(precision, rows, checked_scratch):
    layer, x = mt.quantize(nn.Linear(640, 450), precision), normal(rows, 640)
    check(mt.specialize(layer, x)(x), layer(mt.tensor(x)).numpy())


@pytest.mark.parametrize(
    ("precision", "target", "instruction"),
    [
        ("int8", with_dots(AVX512, bool), "vpdpbusd"),
        ("int8", with_dots(AVX2, bool), "vpdpbusd"),
        ("int8", AVX2, "vpmaddwd"),
        ("int8", with_dots(NAMED["aarch64-linux"][0], bool), "sdot"),
        ("int8", NAMED["aarch64-macos"][0], "sdot"),
        ("int8", NAMED["wasm32"][0], "i32x4.dot_i16x8_s"),
        ("int8", NAMED["cortex-m4"][0], "smlad"),
        ("bfloat16", with_dots(AVX512, bool), "vdpbf16ps"),
        ("float16", AVX2, "vcvtph2ps"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_each_target_uses_its_instruction(precision, target, instruction):
    fast = mt.specialize(nn.Linear(64, 64), normal(6, 64), precision=precision)
    code = explain(fast._plan, target, "assembly")
    assert instruction in code and "maddubs" not in code  # which would saturate


def test_a_portable_artifact_gains_code_only_for_what_it_multiplies(tmp_path):
    def names(*elements):
        return [target.name.removeprefix("x86_64-") for target in for_products(NAMED["x86_64-linux"], elements)]

    assert names() == ["avx512", "avx2", "sse"]
    assert names("bfloat16") == ["avx512-avx512bf16", "avx512", "avx2", "sse"]
    layer, x = mt.quantize(nn.Linear(40, 30)), normal(3, 40)
    package = mt.specialize(layer, x).save(tmp_path, "bytewise")
    assert json.loads((package / "manifest.json").read_text())["variants"].keys() == {
        f"x86_64-{n}" for n in names("uint8")
    }
    check(imported(package).run(x), layer(mt.tensor(x)).numpy())


def test_one_arm_library_runs_with_and_without_the_dot_product(tmp_path):
    layer, x = mt.quantize(nn.Linear(40, 30)), normal(3, 40)
    targets = for_products(NAMED["aarch64-linux"], ["uint8"])
    need_programs(emulator_for(targets[0]))
    package = built(tmp_path, "model", Deployment("aarch64-linux"), layer, x)
    assert [target.needs for target in targets] == [("dotprod",), ()]
    for target in targets:
        check(EmulatedSession(Emulator(package, target)).run(x), layer(mt.tensor(x)).numpy())


class Tied(nn.Module):
    def __init__(self):
        self.words, self.mix = nn.Embedding(520, 512), nn.Linear(512, 512)

    def forward(self, tokens):
        return nn.linear(self.mix(self.words(tokens)).tanh(), self.words.weight.value)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_build_is_smaller_and_says_what_it_cost(precision, backend):
    model, tokens = Tied(), np.array([0, 519, 7])
    fast = mt.specialize(model, tokens, precision=precision, backend=backend)
    facts, want = fast.metadata(), model(mt.tensor(tokens)).numpy()
    assert 0 < error(fast(tokens), want) < ERRORS[precision]
    assert facts["precision"] == precision and ERRORS[precision] / 20 < facts["error"] < ERRORS[precision]
    assert facts["float32_weight_bytes"] == 4 * (520 * 512 + 512 * 513)
    assert facts["weight_bytes"] < 1.16 * (520 * max(BITS[precision], 8) + 512 * BITS[precision]) * 512 / 8
    assert f"{precision}: {facts['weight_bytes']:,} bytes" in fast.explain()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fast))(tokens), fast(tokens))


def test_a_tied_table_is_stored_once_in_float32_too():
    model, tokens = Tied(), np.array([0, 519, 7])
    fast = mt.specialize(model, tokens)
    assert fast.metadata()["weight_bytes"] < 1.1 * 4 * (520 + 512) * 512 and fast.metadata()["precision"] is None
    assert error(fast(tokens), model(mt.tensor(tokens)).numpy()) < 1e-5


def test_outliers_leave_a_wide_row_its_precision():
    layer, x = nn.Linear(512, 512), normal(4, 512)
    x[:, 5], layer.weight.value = 100, layer.weight.value.at[:, 5].set(0)
    plain, want = mt.quantize(layer)(mt.tensor(x)).numpy(), layer(mt.tensor(x)).numpy()
    assert error(mt.specialize(layer, x, precision="int8")(x), want) < 0.7 * error(plain, want)


def test_int8_keeps_rows_apart_and_keeps_nan():
    fast, x = mt.specialize(nn.Linear(24, 9), mt.Spec(("n", 24)), precision="int8"), normal(4, 24)
    x[1] *= 1e6
    x[2, 3] = np.nan
    got = fast(x)
    assert np.isnan(got[2]).all()
    np.testing.assert_array_equal(got[[0, 3]], fast(x[[0, 3]]))


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_conversions_join_their_neighbours(precision):
    layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16))
    model = mt.quantize(layers, precision, [normal(50, 32)] if precision == "int8" else None)
    assert mt.specialize(model, normal(9, 32)).metadata()["launches"] == 1 + 3


@pytest.mark.parametrize("precision", PRECISIONS)
def test_quantize_gives_a_smaller_module_that_saves_and_loads(precision, tmp_path):
    def fresh():
        return nn.Sequential(nn.Conv2d(4, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 9, 64))

    model, x = fresh(), mt.tensor(normal(2, 4, 5, 5))
    want, small, other = model(x).numpy(), mt.quantize(model, precision), mt.quantize(fresh(), precision)
    assert type(small) is type(model) and 0 < error(small(x).numpy(), want) < ERRORS[precision]
    np.testing.assert_array_equal(model(x), want)
    mt.save(tmp_path / "small.safetensors", small)
    mt.load(tmp_path / "small.safetensors", other)
    np.testing.assert_array_equal(other(x), small(x))
    assert (tmp_path / "small.safetensors").stat().st_size < 1.4 * BITS[precision] / 8 * (32 * 36 + 288 * 64)


def test_a_checkpoint_with_other_groups_is_refused(tmp_path):
    mt.save(tmp_path / "small.safetensors", mt.quantize(nn.Linear(96, 4), "int4", group_size=48))
    with pytest.raises(mt.FormatError, match=r"misshapen: weight\.group"):
        mt.load(tmp_path / "small.safetensors", mt.quantize(nn.Linear(96, 4), "int4", group_size=64))


def test_calibration_fixes_the_range():
    layer, x = nn.Linear(16, 8), normal(5, 16)
    small = mt.quantize(layer, "int8", [x[:2], (x[2:],)])
    np.testing.assert_array_equal(small.weight.limits.value, [x.min(), x.max()])
    clipped = layer(mt.tensor((9 * x).clip(x.min(), x.max()))).numpy()
    assert error(mt.specialize(small, x)(9 * x), clipped) < ERRORS["int8"]


def test_a_16_bit_cache_is_read_where_it_lies():
    def attend(q, cache, length):
        return mt.attention(q, cache, cache, kv_length=length)

    q, cache = normal(2, 1, 32), normal(2, 500, 32).astype("float16")
    fast = mt.specialize(attend, q, cache, np.array(0))
    assert fast.metadata()["launches"] == 1
    assert error(fast(q, cache, 77), attend(q, cache.astype("float32"), 77).numpy()) < 1e-5


def test_what_cannot_be_done_is_named():
    with pytest.raises(mt.OptionError, match="no precision called 'int7'"):
        mt.specialize(nn.Linear(2, 2), normal(1, 2), precision="int7")
    with pytest.raises(mt.OptionError, match="calibration is for 'int8'"):
        mt.quantize(nn.Linear(2, 2), "int4", [normal(1, 2)])
    with pytest.raises(mt.OptionError, match="is it empty"):
        mt.quantize(nn.Linear(2, 2), "int8", [])
    with pytest.raises(mt.OptionError, match="pass precision="):
        mt.quantize(nn.ReLU())


def test_the_command_checks_and_reports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "narrow_net.py").write_text("from monotensor import nn\nnet = nn.Linear(64, 64)\n")
    options = "narrow_net.py:net --input x:float32:n,64 --random-weights --precision int8 --target native"
    done = CliRunner().invoke(cli.app, ["specialize", *options.split()])
    assert done.exit_code == 0, done.output
    assert "bytes of weights against 16,640; the error is " in done.output and "checked native" in done.output
    assert "weights in int8" in CliRunner().invoke(cli.app, ["inspect"]).output
