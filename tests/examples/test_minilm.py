"""The MiniLM example agrees with transformers, and its specialised form with its eager one."""

import numpy as np
import pytest

import monotensor as mt
from examples import minilm
from tests.gpus import gpu

TINY = minilm.Config(
    vocab_size=50,
    max_position_embeddings=40,
    hidden_size=24,
    intermediate_size=56,
    num_attention_heads=3,
    num_hidden_layers=2,
)
BATCHES = {
    "one": ["A cat is sleeping on the sofa."],
    "padded": ["", "Hello!", *minilm.SENTENCES, "Ein längerer Satz, mit Umlauten. " * 5],
    "longest": ["far too many words " * 200, "short"],
}


def eager(model, tokens, mask):
    return model(mt.tensor(tokens), mt.tensor(mask)).numpy()


def padded(*lengths):
    tokens = np.random.default_rng(0).integers(TINY.vocab_size, size=(len(lengths), max(lengths)))
    return tokens, np.arange(max(lengths)) < np.array(lengths)[:, None]


def test_padding_changes_nothing():
    model, (tokens, mask) = minilm.MiniLM(TINY), padded(9, 4)
    np.testing.assert_allclose(eager(model, tokens, mask)[1:], eager(model, tokens[1:, :4], mask[1:, :4]), atol=1e-5)


def test_one_specialised_program_agrees_with_eager_at_every_size():
    model = minilm.MiniLM(TINY)
    fast = mt.specialize(model, *minilm.specs(TINY))
    for inputs in (padded(1), padded(7), padded(17, 3, 0), padded(40, 40, 21, 1, 33)):
        np.testing.assert_allclose(fast(*inputs), eager(model, *inputs), atol=1e-5)
    with pytest.raises(mt.ShapeError):
        fast(*padded(41))


@pytest.fixture(scope="module")
def model():
    return minilm.minilm()


@pytest.fixture(scope="module")
def fast(model):
    return mt.specialize(model, *minilm.specs(model.config))


@pytest.fixture(scope="module")
def on_the_gpu():
    model = minilm.minilm().to(gpu())
    return model, mt.specialize(model, *minilm.specs(model.config), backend=gpu())


@pytest.fixture(scope="module", params=BATCHES)
def case(request):
    """Our tokens and mask for some sentences, and the embeddings that transformers gives them."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    sentences = BATCHES[request.param]
    tokenizer, reference = AutoTokenizer.from_pretrained(minilm.PUBLISHED), AutoModel.from_pretrained(minilm.PUBLISHED)
    batch = tokenizer(sentences, padding=True, truncation=True, max_length=512, return_tensors="pt")
    with torch.no_grad():
        states, weights = reference(**batch).last_hidden_state, batch["attention_mask"][:, :, None]
        expected = torch.nn.functional.normalize((states * weights).sum(1) / weights.sum(1))
    return minilm.tokenize(minilm.PUBLISHED, sentences, 512), expected.numpy()


@pytest.mark.full
def test_eager_agrees_with_transformers(model, case):
    inputs, expected = case
    np.testing.assert_allclose(eager(model, *inputs), expected, rtol=0, atol=1e-4)


@pytest.mark.full
def test_specialised_agrees_with_transformers(fast, case):
    inputs, expected = case
    np.testing.assert_allclose(fast(*inputs), expected, rtol=0, atol=1e-4)


@pytest.mark.full
def test_the_gpu_agrees_with_transformers(on_the_gpu, case):
    (model, fast), (inputs, expected) = on_the_gpu, case
    np.testing.assert_allclose(fast(*inputs), expected, rtol=0, atol=1e-4)
    if inputs[0].size <= 64:  # a software adapter takes a while
        with mt.use_backend(gpu()):
            np.testing.assert_allclose(eager(model, *inputs), expected, rtol=0, atol=1e-4)


@pytest.mark.full
def test_loads_from_a_folder(model):
    local = minilm.load(str(minilm.fetch(minilm.PUBLISHED, "config.json").parent))
    np.testing.assert_array_equal(eager(local, *padded(5)), eager(model, *padded(5)))


@pytest.mark.full
@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_narrow_embeddings_point_the_same_way(model, fast, precision):
    narrow = mt.specialize(model, *minilm.specs(model.config), precision=precision)
    for sentences in BATCHES.values():
        inputs = minilm.tokenize(minilm.PUBLISHED, sentences, model.config.max_position_embeddings)
        assert (narrow(*inputs) * fast(*inputs)).sum(1).min() >= 0.99
