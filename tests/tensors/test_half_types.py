"""float16 and bfloat16 as element types: promotion, numbers, draws, transforms, training, files and libraries."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from tests.halves import each_half, rounded
from tests.libraries import library
from tests.paths import assert_matches


def test_promotion():
    half, brain = mt.ones(2, mt.float16), mt.ones(2, mt.bfloat16)
    assert (half + brain).dtype == (half * mt.ones(2)).dtype == mt.float32
    assert (brain * mt.tensor(2.0, "float64")).dtype == (brain + mt.arange(2)).dtype == mt.bfloat16
    assert (brain * 1j).dtype == (half + mt.ones(2, "complex64")).dtype == mt.fft.fft(brain).dtype == mt.complex64
    assert (brain + mt.ones(2, "complex128")).dtype == mt.complex128
    assert nn.linear(half, mt.ones((3, 2))).dtype == mt.float32
    assert mt.attention(*[half[None]] * 3, mask=mt.zeros((1, 1))).dtype == mt.float16
    xp = half.__array_namespace__()
    assert xp.result_type(xp.float16, xp.bfloat16) == mt.float32 and xp.finfo(brain).eps == 2**-7
    assert xp.isdtype(xp.bfloat16, "real floating") and not xp.isdtype(xp.bfloat16, ("integral", xp.float32))
    assert xp.can_cast(brain, xp.float32) and not xp.can_cast(brain, xp.float16)


@each_half
def test_tensors(dtype, backend):
    x = mt.tensor([1.5, -np.inf, np.nan], dtype, backend)
    assert repr(x[:1]) == f"Tensor([1.5], dtype={dtype}, backend={backend.name})" and x[0].item() == 1.5
    assert_matches(pickle.loads(pickle.dumps(x.to("ndarray"))).numpy(), x.numpy())
    assert x.nan_to_num().tolist() == [1.5, x.__array_namespace__().finfo(x).min, 0]
    assert x.astype("int32").tolist() == [1, -(2**31), 0] and mt.signbit(x).tolist()[:2] == [False, True]
    with mt.debug_nans(), pytest.raises(mt.NaNError, match=r"log produced NaN.*-1\.5"):
        (-x[:1]).log()


_NO_OVERFLOW = {
    "numbers": lambda x: [x / 100000, x * 1e-8, 1e6 / x, (x * 1e-3) ** 2.5, x.at[0].multiply(1e-8)],
    "statistics": lambda x: [x.mean(), x.std(), x.norm(), x.logsumexp(), mt.quantile(x, 0.3)],
    "norms": lambda x: [nn.rms_norm(x, 64), nn.normalize(x), nn.group_norm(x[None], 2), nn.cosine_similarity(x, -x)],
    "batch norm": lambda x: [nn.batch_norm(x, None, None, training=True), nn.instance_norm(x[None])],
    "layers": lambda x: [mt.attention(x, x, x, scale=1e-9), nn.avg_pool1d(x, 64), nn.rotary(x, 100001)],
    "losses": lambda x: [nn.l1_loss(x, -x), nn.cross_entropy(x, mt.arange(4)), nn.mse_loss(x[:, :1] > 0, x[:, :1] > 9)],
    "places": lambda x: [nn.interpolate(x[None], 5000, mode="linear"), mt.lerp(x, -x, 1e-3)],
}


@each_half
@pytest.mark.parametrize("name", _NO_OVERFLOW)
def test_nothing_overflows_on_the_way(name, dtype):
    x = mt.tensor(np.random.default_rng(0).uniform(1000, 3000, (4, 64)), dtype)
    wanted = _NO_OVERFLOW[name](x.astype("float32"))
    for _ in range(6):  # the later calls run plans
        for got, want in zip(_NO_OVERFLOW[name](x), wanted, strict=True):
            assert got.isfinite().all()
            assert_matches(got.numpy(), want.numpy().astype(got.dtype), 2)


@each_half
def test_a_backend_of_16_bit_floats(dtype, backend):
    with mt.use_backend(type(backend)(float=dtype)):
        large = mt.arange(100000, 100004)
        assert (large < 100001.5).tolist() == [True, True, False, False] and large.isfinite().all()
        results = [mt.tensor([0.1]), large / 1000, large.log(), large.std(), mt.arange(0.0, 9.0)[-1], mt.eye(1)]
        results += [mt.linspace(0, 1, 3000)[-2], mt.fft.fftfreq(8, 1e-3)[1], nn.sinusoidal_positions(1, 1, 100001.0)]
        wanted = [[0.1], np.full(4, 100), np.full(4, np.log(1e5)), 1.25**0.5, 8, [[1]], 2998 / 2999, 125]
        for got, want in zip(results, [*wanted, [[np.sin(100001)]]], strict=True):
            assert_matches(got.numpy(), rounded(want, dtype))
        layers = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, 8), nn.BatchNorm1d(4), nn.GRU(4, 3))
        assert {x.dtype.name for x in (*layers(mt.ones((2, 4))), nn.init.orthogonal((2, 2)).value)} == {dtype}


@each_half
def test_draws(dtype):
    mt.random.seed(0)
    for low, high in ((0, 1), (-3, -1), (-1, 1), (1, 0), (0.1, 0.3), (mt.tensor(1.0), 2)):
        x = mt.random.uniform(50000, low, high, dtype)
        share = (x.astype("float32") - low) / (high - low)
        assert x.dtype == dtype and share.min() > -0.01 and share.max() < 1 and abs(share.mean() - 0.5) < 0.01
    assert abs(mt.random.normal(50000, dtype=dtype).std() - 1) < 0.02
    assert mt.random.truncated_normal(5000, dtype=dtype).abs().max() <= 2
    assert mt.random.exponential(50000, dtype).min() > 0 and mt.random.gumbel(50000, dtype).isfinite().all()
    assert len(set(mt.random.multinomial(mt.ones(5000, dtype), 20000, True).tolist())) > 4800


@each_half
def test_transforms(dtype, backend):
    def loss(row, scale):
        total, _ = mt.scan(lambda carry, x: (carry + (x * scale).tanh(), None), mt.zeros_like(row[0]), row)
        return total

    x = mt.tensor(np.arange(6).reshape(2, 3) * 1e4, dtype, backend)
    with mt.use_backend(backend):
        got = mt.jit(lambda x, scale: mt.vmap(mt.grad(lambda row: loss(row, scale) * 1e4))(x))(x, 2e-5)
    assert_matches(got.numpy(), rounded(0.2 / np.cosh(x.numpy().astype("float32") * 2e-5) ** 2, dtype), 4)


@each_half
@pytest.mark.parametrize("compiled", [False, True])
def test_small_steps_add_up_in_an_optimiser(dtype, compiled):
    narrow, wide = mt.Param(mt.ones(3, dtype)), mt.Param(mt.ones(3))
    for param in (narrow, wide):
        optimizer = mt.optim.AdamW({"w": param}, 1e-4, clip_norm=1.0)
        step = mt.jit(optimizer.step) if compiled else optimizer.step
        for number in range(60):
            step({"w": mt.full(3, 1024.0, param.value.dtype)})
            if number == 5:
                param.value = param.value.at[0].set(0.5)
    assert wide.value[1] < 0.995
    assert_matches(narrow.value.numpy(), rounded(wide.value.numpy(), dtype))


@each_half
def test_fitting_and_saving(dtype, tmp_path):
    x = np.random.default_rng(0).standard_normal((64, 4))
    with mt.use_backend(mt.NdArray(float=dtype)):
        model, other = nn.Linear(4, 2), nn.Linear(4, 2)
        data = rounded(x, dtype), (x[:, 0] > 0).astype("int64")
        mt.fit(model, mt.optim.Adam(model, 0.1), nn.cross_entropy, data, epochs=10, batch_size=16)
    assert mt.evaluate(model, nn.cross_entropy, data, metrics={"right": mt.accuracy})["right"] > 0.9
    mt.save(tmp_path / "model.safetensors", model)
    mt.load(tmp_path / "model.safetensors", other)
    assert_matches(other.weight.value.numpy(), model.weight.value.numpy())
    assert other.weight.value.dtype == dtype


def test_ml_dtypes_is_imported_only_for_bfloat16(tmp_path):
    code = """if True:
        import sys, monotensor as mt
        with mt.use_backend(mt.NdArray(float="float16")):
            model = mt.nn.Linear(2, 2)
            mt.save(sys.argv[1], model)
            mt.load(sys.argv[1], model)
            model(mt.random.uniform(2)).nan_to_num()
        assert "ml_dtypes" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.safetensors"], check=True)


@each_half
def test_a_kernel_computes_in_float32(dtype):
    ratio, x = mt.kernel(lambda x, y: x * x / y), mt.full(3, 1000.0, dtype)
    assert_matches(ratio(x, 1e5).numpy(), rounded([10] * 3, dtype))
    program = mt.specialize(lambda x: ratio(x, 1e5), mt.Spec((3,), dtype))
    assert_matches(program(x.numpy()), rounded([10] * 3, dtype))
    with pytest.raises(mt.DTypeError, match=f"{dtype}, which Numba does not have"):
        program.njit  # noqa: B018


@each_half
def test_programs_with_state(dtype, backend):
    total = mt.State(mt.ones(3, dtype, backend))

    def add(x):
        total.value += x * mt.tensor([1, 2, 3], dtype)
        return total.value

    program = mt.specialize(add, mt.Spec((3,), dtype), backend=backend)
    program(rounded([1, 1, 1], dtype))
    assert_matches(program([0.5, 0.5, 1]), rounded([2.5, 4, 7], dtype))
    (name,) = program.get_state()
    program.set_state({name: rounded([1, 2, 3], dtype)})
    assert_matches(program.get_state()[name], rounded([1, 2, 3], dtype))
    for wrong in ("float32", "uint16", {"float16": mt.bfloat16, "bfloat16": mt.float16}[dtype]):
        with pytest.raises(mt.DTypeError, match=f"must be {dtype}, not {np.dtype(wrong)}"):
            program(np.ones(3, wrong))


@each_half
def test_dlpack(dtype):
    torch = library("torch")
    theirs = torch.tensor([1.5, -2], dtype=getattr(torch, dtype))
    shared = mt.from_dlpack(theirs)
    theirs += 1
    back = torch.from_dlpack(shared)
    assert (shared.dtype, shared.tolist()) == (dtype, [2.5, -1])
    assert (back.dtype, back.data_ptr()) == (theirs.dtype, theirs.data_ptr())
    assert library("jax").numpy.from_dlpack(shared * 2).tolist() == [5, -2]


@each_half
@pytest.mark.parametrize("name", ["torch", "jax", "dask", "ndonnx"])
def test_other_libraries(name, dtype):
    library(name)

    def function(x):
        rows = mt.concat([x.T[::-1], mt.full((1, 2), 3.0, x.dtype)])[mt.tensor([3, 0, 1])].at[mt.tensor([1])].set(2)
        return mt.dynamic_slice(nn.linear(rows * 1e-8 * 1e5, x[:, :2]).softmax(), mt.tensor(1), 2).unfold(0, 1, 1)

    x = mt.tensor([[100, 200, 300], [400, 500, 600]], dtype)
    if (name, dtype) == ("ndonnx", "bfloat16"):
        with pytest.raises(mt.BackendError, match="ndonnx has no bfloat16"):
            x.to(name)
        with pytest.raises(mt.BackendError, match="ndonnx has no bfloat16"):
            mt.export_onnx(function, mt.Spec(x.shape, dtype))
        return
    with mt.use_backend(name):
        got = function(x.to(name)).compute().numpy()
    assert_matches(got, function(x).numpy(), 1)
    if name == "ndonnx":
        model = mt.export_onnx(function, mt.Spec(x.shape, dtype)).SerializeToString()
        assert_matches(library("onnxruntime").InferenceSession(model).run(None, {"x": x.numpy()})[0], got, 1)
