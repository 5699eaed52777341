"""Random streams: their known answers, their sameness on every path, and their distributions."""

import math
import pickle

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn, random
from monotensor.tensors.backend import Backend
from monotensor.tensors.dispatch import run
from tests.paths import assert_matches

COUNT = 40000


@pytest.fixture(autouse=True)
def _seeded():
    before = random.state.value
    random.seed(11)
    yield
    random.state.value = before


def test_threefry_gives_the_known_answers(path):
    """Key, counter and block, as published with Random123."""
    known = [
        (0, 0, 0, 0, 0x6B200159, 0x99BA4EFE),
        (*[0xFFFFFFFF] * 4, 0x1CB996FC, 0xBB002BE7),
        (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0),
    ]
    *words, first, second = np.array(known, "uint32").T
    assert_matches(path(lambda *words: run(Backend.threefry, *words), *words), first ^ second)


def test_a_seed_fixes_the_stream_and_each_draw_advances_it():
    random.seed(0)
    first, second = random.bits(3).tolist(), random.bits(3).tolist()
    assert first[0] == 0x6B200159 ^ 0x99BA4EFE and not set(first) & set(second)
    random.seed(2**64)
    assert random.bits((1, 5))[0, :3].tolist() == first
    for seed in (-1, 2**40 + 3):
        random.seed(mt.tensor(seed))
        assert random.state.value.tolist() == random.seeded(seed).tolist()
    random.state.value = np.array([5, 6, 2**32 - 1], "uint32")
    random.bits()
    assert random.state.value.tolist() == [5, 7, 0]


def _draws(x):
    return (
        random.uniform(x.shape, -1, 3),
        random.normal(x.shape, x, 2, "float64"),
        random.integers(-5, x.shape[1], x.shape),
        random.bernoulli(x.sigmoid()),
        random.categorical(x),
        random.truncated_normal(x.shape),
        mt.attention(x, x, x, causal=True, dropout=0.5),
    )


def test_compiled_draws_are_the_eager_ones(compiled_path):
    x = np.linspace(-1, 1, 3 * 37, dtype="float32").reshape(3, 37)
    program = compiled_path.prepare(_draws, compiled_path.spec(x))
    for _ in range(2):
        for got, want in zip(program(x), _draws(mt.tensor(x)), strict=True):
            assert_matches(got, want.numpy(), 64, 1)
        assert program.get_state()["random"].tolist() == random.state.value.tolist()


def test_draws_in_control_flow_act_as_in_python():
    def function():
        _, rows = mt.scan(lambda carry, _: (carry, random.bits(2)), 0, length=3)
        picked = mt.cond(random.bernoulli(), lambda: random.bits() ^ random.bits(), random.bits)
        tries = mt.while_loop(lambda _: random.bernoulli(0.8), lambda n: n + 1, 0)
        return rows, picked, tries, random.permutation(9)

    program = mt.specialize(function)
    for _ in range(5):
        assert [x.tolist() for x in program()] == [x.tolist() for x in function()]


def test_each_session_can_be_seeded():
    program = mt.specialize({"draw": (lambda: random.bits(4),), "seed": (random.seed, mt.Spec((), "int64"))})
    one, other = program.session(), program.session()
    one.set_state({"random": random.seeded(7)})
    other.seed(7)
    random.seed(7)
    assert one.draw().tolist() == other.draw().tolist() == random.bits(4).tolist() != program.draw().tolist()


def test_the_state_is_saved_beside_a_module(tmp_path):
    model, file = nn.Linear(2, 2), tmp_path / "model.safetensors"
    mt.save(file, model, random.state)
    following = random.bits(4).tolist()
    mt.load(file, model)
    assert random.bits(4).tolist() != following
    for objects in [(random.state,), (random.state, model)]:
        mt.load(file, *objects)
        assert random.bits(4).tolist() == following
    mt.save(file, model)
    with pytest.raises(mt.FormatError, match="missing: monotensor/random"):
        mt.load(file, model, random.state)
    assert pickle.loads(pickle.dumps(random.state)) is random.state


def _beyond(x):
    return np.vectorize(math.erfc)(np.asarray(x) / math.sqrt(2)) / 2


def _truncated(lower, upper):
    def share(x):
        return (_beyond(lower) - _beyond(x)) / (_beyond(lower) - _beyond(upper))

    return lambda dtype: random.truncated_normal(COUNT, lower, upper, dtype=dtype), share


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("draw", "share_below"),
    [
        (lambda dtype: random.uniform(COUNT, 2, 6, dtype), lambda x: (x - 2) / 4),
        (lambda dtype: random.normal(COUNT, 1, 3, dtype), lambda x: 1 - _beyond((x - 1) / 3)),
        (lambda dtype: random.exponential(COUNT, dtype), lambda x: 1 - np.exp(-x)),
        (lambda dtype: random.gumbel(COUNT, dtype), lambda x: np.exp(-np.exp(-x))),
        *[_truncated(*bounds) for bounds in [(-2, 2), (-math.inf, 0.5), (5, 9)]],
    ],
)
def test_floats_have_their_distribution(draw, share_below, dtype):
    values = draw(dtype).numpy()
    shares = share_below(np.sort(values).astype(float))
    assert values.dtype == dtype and shares[0] >= 0 and shares[-1] <= 1
    assert abs(shares - np.arange(COUNT) / COUNT).max() < 2 / math.sqrt(COUNT)  # Kolmogorov's test at 0.1%
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 4 / math.sqrt(COUNT)


WEIGHTS = np.array([0, 1, 0, 3, 4, 0], "float32")


@pytest.mark.parametrize(
    ("draw", "weights"),
    [
        (lambda: random.integers(-3, 4, COUNT, "int8") + 3, [1] * 7),
        (lambda: random.integers(0, 3 * 2**50, COUNT, "uint64") >> 50, [1] * 3),
        (lambda: random.bernoulli(0.3, COUNT), [7, 3]),
        (lambda: random.bernoulli(0.0, COUNT) | ~random.bernoulli(1.0, COUNT), [1, 0]),
        (lambda: random.categorical(mt.log(WEIGHTS) + 1000, shape=COUNT), WEIGHTS),
        (lambda: random.multinomial(WEIGHTS, COUNT, replacement=True), WEIGHTS),
        (lambda: random.multinomial(mt.tile(WEIGHTS, COUNT, 1), 2)[:, 0], WEIGHTS),
    ],
)
def test_choices_have_their_probabilities(draw, weights):
    expected = COUNT * np.array(weights) / np.sum(weights)
    counts = np.bincount(draw().numpy().astype(int), minlength=len(expected))
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_uniform_never_reaches_its_upper_bound():
    for high in (2**24 + 4, mt.tensor(2.0**24 + 4)):
        assert random.uniform(100, 2**24, high).max() < high


def test_a_permutation_keeps_every_row():
    x = mt.arange(100).reshape(2, 50)
    shuffled = random.permutation(x, 1)
    assert (shuffled != x).any() and (shuffled.sort() == x).all() and (shuffled[1] - shuffled[0] == 50).all()


def test_attention_drops_weights_after_normalising_them():
    q, k, v = random.normal((200, 4)), random.normal((30, 4)), mt.eye(30)
    weights, dropped = (mt.attention(q, k, v, dropout=p).numpy() for p in (0, 0.25))
    assert abs((dropped == 0).mean() - 0.25) < 0.02
    assert np.allclose(dropped, np.where(dropped == 0, 0, weights / 0.75))
    assert not mt.attention(q, k, v, dropout=1).any()
