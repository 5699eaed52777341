"""Every tile and every way to cut a row, whichever the cost rule would pick; and tuning."""

import json
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import monotensor as mt
from monotensor import nn
from monotensor.backends.wgpu import tuning
from monotensor.codegen.kernels.formula import Literal
from monotensor.codegen.wgsl.schedules import product
from monotensor.runtime.gpu.tiling import best_way
from tests.gpus import PORTABLE, UNROLLED, WHOLE, gpu

full = pytest.mark.full


def whole_numbers(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def agree(backend, function, *arrays, symbolic=False, tolerance=0.0):
    specs = [mt.Spec([f"n{n}" if symbolic and n > 1 else n for n in x.shape], x.dtype) for x in arrays]
    got = mt.specialize(function, *specs, backend=backend)(*arrays)
    for ours, theirs in zip(got, function(*map(mt.tensor, arrays)), strict=True):
        assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize(
    ("device", "number", "splits"),
    [
        *[(WHOLE, number, 1 + 2 * (number % 2)) for number in range(5)],
        *[pytest.param(WHOLE, number, 3 - 2 * (number % 2), marks=full) for number in range(1, 5)],
        pytest.param(PORTABLE, 4, 2, marks=full),
        *[pytest.param(UNROLLED, number, 1 + number % 2, marks=full) for number in (1, 4)],
    ],
)
def test_each_tile_with_each_layout_and_ragged_edges(device, number, splits, monkeypatch):
    monkeypatch.setattr(product, "ways", lambda tiles, *_, **__: [(tiles[number], splits)])
    weight = mt.tensor(whole_numbers(12, 8, 3, 3))

    def function(a, b, c, d, image):
        results = nn.relu(a @ b + b[0]), c.mT @ d.mT
        return results if device == UNROLLED else (*results, nn.conv2d(image, weight, stride=2, padding=1))

    shapes = (133, 72), (72, 140), (2, 51, 130), (2, 67, 51), (2, 8, 9, 11)
    agree(gpu(device), function, *[whole_numbers(*shape) for shape in shapes])


@pytest.mark.parametrize("dtype", ["int8", "int64", "float64"])
def test_products_of_other_types_with_a_split_depth(dtype):
    a, b = whole_numbers(33, 9000, dtype=dtype), whole_numbers(9000, 35, dtype=dtype)
    agree(gpu(), lambda a, b: [(a @ b).astype("int64")], a, b)


def test_one_program_picks_a_tile_for_each_size():
    fast = mt.specialize(lambda a, b: a @ b, mt.Spec(("m", "k")), mt.Spec(("k", "n")), backend=gpu())
    shaders = set()
    for m, k, n in ((1, 50, 70), (40, 40, 40), (30, 3000, 30), (200, 70, 260), (700, 20, 600), (3, 0, 2)):
        a, b = whole_numbers(m, k), whole_numbers(k, n)
        assert_array_equal(fast(a, b), a @ b)
        shaders |= {x.shader for x in fast._build.dispatches(0, {"m": m, "k": k, "n": n})}
    assert len(shaders) >= 4


def test_the_cost_rule_fills_a_large_device():
    tiles = [None, *product._TILES]
    assert best_way(tiles, 1, 4096, 4096, 4096, units=128) == (tiles[-1], 1)
    assert best_way(tiles, 1, 1, 4096, 4096, units=128)[0] is None
    tile, splits = best_way(tiles, 1, 49, 512, 4608, units=128)
    assert tile.rows <= 64 and splits * -(-49 // tile.rows) * 512 // tile.columns >= 64


@pytest.mark.parametrize(
    ("device", "symbolic"),
    [(WHOLE, True), (PORTABLE, False), *[pytest.param(*x, marks=full) for x in ((WHOLE, False), (PORTABLE, True))]],
)
def test_long_rows_are_cut_into_pieces(device, symbolic):
    def function(x):
        y = x.T
        along = x.sum(1), x.argmax(1), x.cumsum(1), mt.layer_norm(x), x.argsort(1), mt.topk(x, 5)[1]
        return *along, y.max(0), y.argmin(0), y.cumsum(0), (y > 2).any(0)

    agree(gpu(device), function, whole_numbers(2, 70004), symbolic=symbolic, tolerance=1e-5)
    agree(gpu(device), lambda x: (x.sum(0), x.argmax(0), x.cumsum(0)), whole_numbers(9001, 8), symbolic=symbolic)


@full
def test_the_attention_of_a_large_gpu():
    q, k = whole_numbers(70, 2, 70, 16) / 4, whole_numbers(70, 2, 45, 16) / 4
    agree(gpu(UNROLLED), lambda q, k: [mt.attention(q, k, k, k[..., None, :, 0] > -0.5)], q, k, tolerance=1e-5)


def test_tuning_checks_each_candidate_and_is_cached(monkeypatch, tmp_path):
    gpu()
    monkeypatch.setenv("MONOTENSOR_CACHE", str(tmp_path))
    monkeypatch.setattr(product, "_TUNED", 3)
    backend, a, b, tried = mt.Wgpu(tune=True), whole_numbers(40, 200), whole_numbers(200, 36), []

    def spoiling(out, kernel, tile, splits, plain=product.schedule_way):
        """Every candidate but the second reads no right operand, and so is quick."""
        if tile is not None and (tile, splits) not in tried:
            tried.append((tile, splits))
        spoilt = tile is not None and tried.index((tile, splits)) != 1
        plain(out, replace(kernel, right=Literal(kernel.right.dtype, 1)) if spoilt else kernel, tile, splits)

    monkeypatch.setattr(product, "schedule_way", spoiling)
    agree(backend, lambda a, b: [(a @ b).tanh()], a, b, tolerance=1e-6)
    (stored,) = tmp_path.iterdir()
    assert json.loads(stored.read_bytes()[32:]) in ([list(tried[1][0]), tried[1][1]], [None, 1])
    monkeypatch.setattr(tuning, "_quickest", None)
    agree(backend, lambda a, b: [a @ b], a, b)
    backend.close()


def test_indices_beyond_a_tile_or_in_a_margin_are_never_looked_up():
    def function(table, at):
        rows = table[at - 7]  # whatever lies past the end of `at` is out of range
        return (
            mt.attention(rows, table, table),
            nn.max_pool1d(rows[None].mT, 3, 1, 1),
            mt.pad(rows * 2, ((5, 70), (0, 0))),
        )

    agree(gpu(), function, whole_numbers(3, 8), np.array([9, 7, 8, 7, 9]), tolerance=1e-5)


def test_a_weighted_mean_is_one_dispatch():
    def function(x, w):
        return (x * w).sum(1) / mt.maximum(w.sum(1), 1), (w * x).sum(0, keepdims=True) / w.sum(0, keepdims=True)

    x, w = whole_numbers(5, 5, 5), abs(whole_numbers(5, 5, 1)) + 1
    agree(gpu(), function, x, w, tolerance=1e-6)
    agree(gpu(), lambda x, w: [(x * w).sum(1) / w.sum(1).T, (x * w).sum(1) / w.sum(1)[:, 0]], x, w, tolerance=1e-6)
    assert mt.specialize(function, x, w, backend=gpu()).metadata()["launches"] == 2
