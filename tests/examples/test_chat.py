"""The chat example: its program agrees with the eager model and with transformers, and keeps its cache in place."""

import copy
import re
from dataclasses import replace

import numpy as np
import pytest
import tokenizers

import monotensor as mt
from benchmarks.decoding import perplexity
from examples import chat
from monotensor.runtime.artifact import Artifact
from monotensor.runtime.session import Session

CONTEXT = 150
TINY = chat.Config(
    vocab_size=320,
    hidden_size=128,
    intermediate_size=128,
    num_attention_heads=8,
    num_key_value_heads=2,
    num_hidden_layers=2,
    context=CONTEXT,
)
TEXT = np.random.default_rng(0).integers(TINY.vocab_size, size=CONTEXT)


def random_model(config):
    mt.random.seed(0)
    model = chat.SmolLM(config)
    model.words.weight.value *= 0.1  # or the layers would hardly matter
    return model


@pytest.fixture(scope="module")
def tiny():
    return random_model(TINY)


@pytest.fixture(scope="module")
def expected(tiny):
    """The logits after each token of the text, which the eager model reads all at once."""
    model = copy.deepcopy(tiny)
    return model.logits(model.read(mt.tensor(TEXT))).numpy()


@pytest.fixture(scope="module")
def program(tiny):
    return mt.specialize(chat.entry_points(tiny))


def check_in_pieces(prefill, decode, expected, atol=2e-5):
    for start, stop in ((0, 5), (5, 6), (6, 7), (7, 147), (147, 148), (148, 149), (149, 150)):
        logits = decode(np.array(TEXT[start])) if stop == start + 1 else prefill(TEXT[start:stop])
        np.testing.assert_allclose(logits, expected[stop - 1], atol=atol)


def check_in_place(program):
    """Decoding has no room for a copy of a cache, and only attention has a loop as long as the context."""
    workspace = sum(size for name, size in program.memory_ledger("decode").items() if "workspace" in name)
    assert workspace < program.get_state()["layers.0.attention.keys.rows"].nbytes
    assert set(re.findall(rf"(\w+)\(.*< {CONTEXT}\b", program.explain("kernels"))) == {"Attention"}


def test_the_eager_model_may_read_a_text_in_pieces(tiny, expected):
    model = copy.deepcopy(tiny)
    check_in_pieces(lambda x: model.prefill(mt.tensor(x)), lambda x: model.decode(mt.tensor(x)), expected)


def test_prefill_and_decode_agree_with_the_eager_model(tiny, expected, backend):
    program = mt.specialize(chat.entry_points(tiny), backend=backend)
    check_in_pieces(program.prefill, program.decode, expected)


def test_a_call_beyond_the_context_fails_and_leaves_the_cache_alone(program, expected):
    session = program.session()
    session.prefill(TEXT[:-1])
    before = session.get_state()
    with pytest.raises(mt.BoundsError):
        session.prefill(TEXT[:2])
    np.testing.assert_equal(session.get_state(), before)
    np.testing.assert_allclose(session.decode(np.array(TEXT[-1])), expected[-1], atol=2e-5)
    with pytest.raises(mt.BoundsError):
        session.decode(np.array(0))


def test_decoding_touches_only_the_filled_part_of_the_cache(program, expected):
    session = program.session()
    caches = {name: np.full_like(x, np.nan) for name, x in session.get_state().items() if x.ndim}
    session.set_state(caches)
    session.prefill(TEXT[:9])
    np.testing.assert_allclose(session.decode(np.array(TEXT[9])), expected[9], atol=2e-5)
    for name in caches:
        assert np.isnan(session.get_state()[name]).all(axis=(0, 1, 3)).tolist() == [False] * 10 + [True] * 140
    check_in_place(program)


def test_a_layer_of_decoding_takes_few_launches(program):
    assert len(re.findall(r"^  kernel", program.explain().split("\ndecode(")[1], re.MULTILINE)) <= 8 + 2 * 14


def test_int8_with_a_float16_cache_stays_close_and_in_place(tiny, expected, backend):
    model = random_model(replace(TINY, cache_dtype="float16"))
    program = mt.specialize(chat.entry_points(model), backend=backend, precision="int8")
    check_in_pieces(program.prefill, program.decode, expected, atol=0.15)
    check_in_place(program)
    assert program.memory_ledger("decode")["weights"] < 1.2 * sum(x.value.size for x in tiny.parameters().values())


def test_the_cache_is_not_part_of_a_checkpoint(tiny, tmp_path):
    from safetensors.numpy import load_file

    mt.save(tmp_path / "tiny.safetensors", tiny)
    assert set(load_file(tmp_path / "tiny.safetensors")) == set(tiny.parameters())


def test_one_artifact_has_both_entry_points_and_one_copy_of_the_weights(tiny, program, expected, tmp_path):
    artifact = Artifact(program.save(tmp_path, name="tiny", target="native"), "tiny")
    loaded = artifact.program(artifact.variants[0])
    session = Session(loaded)
    check_in_pieces(session.prefill, session.decode, expected)
    assert loaded.weights.size < 1.01 * sum(4 * x.value.size for x in tiny.parameters().values())


@pytest.mark.parametrize("context", [0, 101])
def test_a_context_that_the_model_cannot_have_is_refused(tmp_path, context):
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 100}')
    with pytest.raises(ValueError, match="1 to 100 tokens"):
        chat.load(str(tmp_path), context=context)


def test_sampling_follows_the_softmax_of_the_likeliest():
    logits = np.log(np.array([0.1, 0.6, 0.01, 0.3], np.float32))
    assert chat.Sampler()(logits) == 1
    sample = chat.Sampler(temperature=0.5, top_k=3, seed=0)
    shares = np.bincount([sample(logits) for _ in range(2000)]) / 2000
    np.testing.assert_allclose(shares, np.array([0.01, 0.36, 0, 0.09]) / 0.46, atol=0.03)
    with pytest.raises(ValueError, match="temperature"):
        chat.Sampler(-1)


@pytest.fixture(scope="module")
def bytewise():
    """A tokenizer with a token for each byte."""
    words = {letter: number for number, letter in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([chat.START, chat.END])
    return tokenizer


def test_a_conversation_streams_whole_characters_until_the_context_is_full(tiny, program, bytewise):
    script, seen = iter(bytewise.encode(f"é😀!{chat.END}no{chat.END}" + "a" * CONTEXT).ids), []
    talk = chat.Chat(program, bytewise, CONTEXT, lambda logits: seen.append(logits) or next(script))
    assert [piece for piece in talk.reply("a", 20) if piece] == ["é", "😀", "!"]
    assert "".join(talk.reply("b", 20)) == "no"
    whole = copy.deepcopy(tiny).prefill(mt.tensor(talk.tokens))
    np.testing.assert_allclose(seen[-1], whole, atol=2e-5)
    with pytest.raises(chat.ContextFullError, match="context is full"):
        list(talk.reply("c", CONTEXT))


@pytest.mark.full
def test_greedy_decoding_gives_the_same_tokens_as_transformers():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(chat.PUBLISHED)
    reference = AutoModelForCausalLM.from_pretrained(chat.PUBLISHED, dtype=torch.float32)
    model = chat.load(chat.PUBLISHED)
    program = mt.specialize(chat.entry_points(model))
    talk, turns = chat.Chat(program, chat.load_tokenizer(chat.PUBLISHED), model.config.context, chat.Sampler()), []
    for message in ("Tell me a long story about a lighthouse.", "Now describe its keeper at length."):
        turns.append({"role": "user", "content": message})
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        tokens = reference.generate(**prompt, do_sample=False, max_new_tokens=64)[0].tolist()
        turns.append({"role": "assistant", "content": "".join(talk.reply(message, 64))})
        assert len(tokens) == prompt["input_ids"].shape[1] + 64
        assert talk.tokens == tokens
        assert turns[-1]["content"] == tokenizer.decode(tokens[-64:])


@pytest.mark.full
def test_int8_raises_perplexity_by_under_two_percent():
    plain = perplexity("float32")
    assert plain < 20
    assert plain != perplexity("int8") < 1.02 * plain
