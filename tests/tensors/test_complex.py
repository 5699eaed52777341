"""Complex tensors against NumPy, on every path."""

import pickle

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn, optim
from tests.paths import COMPILED, EAGER, GPU_COMPILED, GPU_EAGER

PATHS = [
    EAGER,
    COMPILED[0],
    *[pytest.param(x, marks=pytest.mark.full) for x in (COMPILED[-1], GPU_COMPILED[0], GPU_EAGER)],
]
each_path = pytest.mark.parametrize("path", PATHS, ids=str)
RANDOM = np.random.default_rng(0)
UNARY = (
    "negative abs sign sqrt exp expm1 log log1p log2 log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
)


def draw(*shape, dtype="complex64"):
    return np.asarray(RANDOM.standard_normal((*shape, 2)) @ [1, 1j], dtype)


def close(got, expected, tolerance=2e-5):
    for number, (a, b) in enumerate(zip(got, expected, strict=True)):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=f"result {number}", strict=True)


def agree(path, function, *arrays):
    close(path(lambda *x: function(mt, *x), *arrays), function(np, *arrays))


@each_path
def test_maths_functions_on_both_sides_of_each_branch_cut(path):
    cuts = [
        complex(re, im) for a in (-2.5, -0.5, 0.5, 2.5) for zero in (0.0, -0.0) for re, im in ((a, zero), (zero, a))
    ]
    z = np.concatenate([draw(40), np.array(cuts, "complex64")])
    z = z[z.imag != 0] if path.gpu else z  # WGSL may drop the sign of a zero
    z = z[z.real != 0] if path.gpu else z
    names = [name for name in UNARY.split() if name != "log1p"]
    agree(path, lambda xp, x: [*[getattr(xp, name)(x) for name in names], xp.log1p(x + 4)], z)


@each_path
def test_arithmetic_with_numbers_and_real_tensors(path):
    def function(xp, a, b, r):
        mixed = a * r, r / a, a + 2, 1j * r, a * (2 - 3j), a**2, a**b, xp.where(r > 0, a, r), a == a.conj()
        return a + b, a - b, a * b, a / b, *mixed, a.real, b.imag, xp.angle(a), r.astype("complex64"), xp.isfinite(a)

    agree(path, function, draw(3, 5), draw(5), draw(3, 1).real)


@each_path
def test_products_sums_and_movement(path):
    def function(xp, a, b):
        sums = a @ b, a.sum(0), a.mean(), a.prod(1), xp.cumsum(a, 1), a.var(0), xp.vecdot(a, a * 1j)
        return *sums, a.T, a[::-1, 1:3], a.reshape(-1), xp.concat([a.T, b], axis=1), xp.take(a, xp.arange(2), 1)

    agree(path, function, draw(3, 5), draw(5, 4))


@each_path
def test_transforms_of_several_axes(path):
    def function(xp, z, x):
        fft, half = xp.fft, xp.fft.rfft2(x)
        return (
            fft.fftshift(fft.fft2(z)),
            fft.ifftn(z, (4, 8), (0, 1)),
            half,
            fft.irfft2(half),
            fft.hfft(z),
            fft.ihfft(x),
        )

    arrays = draw(5, 6), draw(4, 6).real
    prepared = path.prepare(lambda *x: function(mt, *x), *[mt.Spec(x.shape, x.dtype) for x in arrays])
    close(prepared(*arrays), function(np, *arrays))


def test_frequencies():
    close(
        [mt.fft.fftfreq(5, 0.5, "float64"), mt.fft.rfftfreq(6, dtype="float64")],
        [np.fft.fftfreq(5, 0.5), np.fft.rfftfreq(6)],
    )


@pytest.mark.parametrize("path", PATHS[:2], ids=str)
def test_complex128_keeps_its_digits_and_extremes_do_not_overflow(path):
    a, b = draw(6, dtype="complex128"), draw(6, dtype="complex128")
    function = lambda xp, a, b: (a * 1e300 / (b * 1e300), xp.abs(a * 1e300), xp.exp(a), xp.sqrt(b), xp.tanh(a * 900))  # noqa: E731
    close(path(lambda *x: function(mt, *x), a, b), function(np, a, b), 1e-13)


@each_path
def test_control_flow_carries_complex_values(path):
    def function(z, turn):
        last, all_sums = mt.scan(lambda total, x: (total * turn + x, total), mt.zeros_like(turn), z)
        return last, all_sums, mt.cond(last.real.sum() > 0, lambda: last * 1j, lambda: turn)

    z, turn = draw(4, 3), draw(3)
    totals = [np.zeros_like(turn)]
    for x in z:
        totals.append(totals[-1] * turn + x)
    close(
        path(function, z, turn),
        [totals[-1], np.stack(totals[:-1]), totals[-1] * 1j if totals[-1].real.sum() > 0 else turn],
    )


@each_path
def test_gradients_and_batches(path):
    def loss(z, w):
        return (mt.fft.fft(z * w, 8).abs() ** 2).sum()

    z, w = draw(3, 8), draw(8)
    got = path(lambda z, w: [mt.vmap(lambda row: mt.grad(loss)(row, w))(z)], z, w)
    close(got, [16 * z * np.abs(w) ** 2], 1e-4)  # by Parseval, the loss is 8 Σ|z|²|w|²


@pytest.mark.parametrize("path", [EAGER, GPU_EAGER], ids=str)
def test_jit_updates_complex_state_in_place(path):
    with mt.use_backend(path.backend):
        z = draw(4)
        phase = mt.State(mt.tensor(z))

        @mt.jit
        def turn(by):
            phase.value = phase.value * by
            return phase.value

        before = phase.value
        results = [turn(mt.tensor(1j)).numpy() for _ in range(3)]
    close([*results, before.numpy()], [z * 1j, -z, z * -1j, z])


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_checkpoints_and_pickles(dtype, tmp_path):
    saved, loaded = nn.Module(), nn.Module()
    saved.z, loaded.z = mt.State(mt.tensor(z := draw(3, 2, dtype=dtype))), mt.State(mt.zeros((3, 2), dtype))
    mt.save(tmp_path / "z.safetensors", saved)
    mt.load(tmp_path / "z.safetensors", loaded)
    close([loaded.z.value.numpy(), pickle.loads(pickle.dumps(saved.z.value)).numpy()], [z, z], 0)


def test_types():
    z, x = mt.tensor([1j, 2]), mt.ones((2,), "float64")
    assert [each.dtype.name for each in (z, z * x, x * 1j, z.abs(), z * mt.arange(2))] == [
        "complex64", "complex128", "complex128", "float32", "complex64"
    ]  # fmt: skip
    assert complex(z[0]) == 1j


@pytest.mark.parametrize(
    "function",
    [
        mt.max,
        mt.sort,
        mt.floor,
        mt.argmax,
        mt.softmax,
        mt.erf,
        mt.jacobian(mt.exp),
        lambda z: z < z,
        lambda z: z % z,
        lambda z: z.astype("float32"),
    ],
)
def test_what_needs_an_order_or_drops_a_part_is_refused(function):
    with pytest.raises(mt.DTypeError, match="complex"):
        function(mt.tensor([1j, 2]))


def test_gradients_at_a_zero():
    z = mt.tensor([2 + 1j, 0, 3j])
    for function, expected in [
        (lambda z: z.prod(), [0, -3 - 6j, 0]),
        (lambda z: z.cumprod(0).sum(), [1, -1 - 7j, 0]),
        (lambda z: (z * [0, 1, 1]).prod(), [0, 0, 0]),
        (lambda z: z[1].sign(), [0, 0, 0]),
        (lambda z: (z ** mt.tensor(1 + 0j)).sum(), [1, 1, 1]),
    ]:
        np.testing.assert_allclose(mt.grad(lambda z, f=function: f(z).real)(z), expected, atol=1e-5)
    assert mt.tensor([0, 1e30j, 1e30]).cumprod(0).tolist() == [0, 0, 0]


def test_clipping_takes_the_size_of_a_complex_gradient():
    grads = {"z": mt.tensor([3j, 4])}
    assert optim.global_norm(grads).item() == 5
    np.testing.assert_allclose(optim.clip_by_norm(grads, 1)["z"], [0.6j, 0.8], atol=1e-6)
