"""llama.cpp as a peer: writes the chat example's weights as a GGUF file, and runs it through the bare C calls."""

import ctypes
import logging
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from platformdirs import user_cache_path

from examples import chat

# Our names for the parts of a layer, and GGUF's.
NAMES = {
    "attention_norm": "attn_norm",
    "attention.query": "attn_q",
    "attention.key": "attn_k",
    "attention.value": "attn_v",
    "attention.output": "attn_output",
    "gate_norm": "ffn_norm",
    "gate": "ffn_gate",
    "expand": "ffn_up",
    "contract": "ffn_down",
}


def _tensors(model: chat.SmolLM) -> dict[str, np.ndarray]:
    weights = {key.removesuffix(".weight"): x.value.numpy() for key, x in model.parameters().items()}
    tensors = {"token_embd": weights["words"], "output_norm": weights["norm"]}
    for number in range(len(model.layers)):
        for ours, theirs in NAMES.items():
            weight = weights[f"layers.{number}.{ours}"]
            if theirs in ("attn_q", "attn_k"):  # its rotary pairs neighbours, where ours pairs the halves of a head
                halves = weight.reshape(-1, 2, model.config.head_width // 2, weight.shape[1])
                weight = halves.swapaxes(1, 2).reshape(weight.shape)
            tensors[f"blk.{number}.{theirs}"] = weight
    return tensors


def gguf_file(model: chat.SmolLM, kind: str) -> Path:
    """The published model as Q8_0 or Q4_0. The table of words is Q8_0 in both, as llama.cpp's own tool leaves it."""
    path = user_cache_path("monotensor-benchmarks", ensure_exists=True) / f"{Path(chat.PUBLISHED).name}-{kind}.gguf"
    if path.exists():
        return path
    config, writer = model.config, gguf.GGUFWriter(partial := path.with_suffix(".partial"), "llama")
    writer.add_context_length(model.config.context)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_tokenizer_model("none")
    for name, weight in _tensors(model).items():
        stored = gguf.GGMLQuantizationType["F32" if weight.ndim == 1 else "Q8_0" if name == "token_embd" else kind]
        writer.add_tensor(f"{name}.weight", gguf.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.replace(path)


class Llama:
    """One text in llama.cpp. It has a float16 cache, and repacks the weights for this CPU where it can."""

    def __init__(self, model: chat.SmolLM, kind: str, threads: int, flash_attention: bool) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama_cpp.llama_backend_init()
        loading = llama_cpp.llama_model_default_params()
        loading.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # not mapped, so that it can have huge pages
        loaded = llama_cpp.llama_model_load_from_file(bytes(path := gguf_file(model, kind)), loading)
        if not loaded:
            raise RuntimeError(f"llama.cpp cannot load {path}; delete it, and it will be written again")
        running = llama_cpp.llama_context_default_params()
        running.n_ctx, running.n_threads, running.n_threads_batch = model.config.context, threads, threads
        running.flash_attn_type, running.no_perf = int(flash_attention), True
        self._context, self._words = llama_cpp.llama_init_from_model(loaded, running), model.config.vocab_size
        self.weight_bytes = llama_cpp.llama_model_size(loaded)

    def rewind(self, length: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, length, -1)

    def read(self, tokens: np.ndarray) -> np.ndarray:
        """The logits of the next token, where they lie."""
        held = (ctypes.c_int32 * len(tokens))(*tokens)  # a batch only points at it
        if status := llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(held, len(held))):
            raise RuntimeError(f"llama_decode failed with status {status}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), (self._words,))
