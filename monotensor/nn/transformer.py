"""PyTorch's transformer: layers of an encoder and of a decoder, stacks of them, and the whole."""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, TypeAlias

from monotensor.nn import init
from monotensor.nn.activations import gelu, relu
from monotensor.nn.attention import MultiheadAttention
from monotensor.nn.checks import check_choice, check_positive
from monotensor.nn.dropout import Dropout
from monotensor.nn.layers import LayerNorm, Linear
from monotensor.tensors.functions.creation import arange
from monotensor.tensors.functions.elementwise import where
from monotensor.tensors.module import Module
from monotensor.tensors.symbolic import Size
from monotensor.tensors.tensor import AnyTensor, B, D, Tensor

_Function: TypeAlias = Callable[[AnyTensor], AnyTensor]
_Mask: TypeAlias = Tensor[B, Any, Any] | None
_ACTIVATIONS: dict[str, _Function] = {"relu": relu, "gelu": gelu}


def _attend(
    layer: MultiheadAttention, memory: AnyTensor | None, mask: _Mask, padding: _Mask, causal: bool | None, x: AnyTensor
) -> AnyTensor:
    source = x if memory is None else memory
    return layer(x, source, source, padding, need_weights=False, attn_mask=mask, is_causal=bool(causal))[0]


class _Layer(Module):
    """Residual blocks: one for each attention, and then a feed-forward one."""

    _ATTENTIONS: ClassVar[tuple[str, ...]]
    self_attn: MultiheadAttention
    norm1: LayerNorm
    norm2: LayerNorm

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | _Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        for name in self._ATTENTIONS:
            setattr(self, name, MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first))
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        for number in range(1, len(self._ATTENTIONS) + 2):
            setattr(self, f"norm{number}", LayerNorm(d_model, layer_norm_eps, bias=bias))
        if isinstance(activation, str):
            check_choice("an activation that is not a function", activation, _ACTIVATIONS)
            activation = _ACTIVATIONS[activation]
        self.norm_first, self.activation = norm_first, activation

    def _feed_forward(self, x: AnyTensor) -> AnyTensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _blocks(self, x: AnyTensor, *attentions: _Function) -> AnyTensor:
        for number, block in enumerate([*attentions, self._feed_forward], 1):
            norm = getattr(self, f"norm{number}")
            x = x + self.dropout(block(norm(x))) if self.norm_first else norm(x + self.dropout(block(x)))
        return x


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward network. Masks are as for `MultiheadAttention`."""

    _ATTENTIONS = ("self_attn",)

    def forward(
        self,
        src: Tensor[B, D],
        src_mask: _Mask[B] = None,
        src_key_padding_mask: _Mask[B] = None,
        is_causal: bool = False,
    ) -> Tensor[B, D]:
        return self._blocks(src, partial(_attend, self.self_attn, None, src_mask, src_key_padding_mask, is_causal))


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to the encoder's `memory`, and a feed-forward network."""

    _ATTENTIONS = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention
    norm3: LayerNorm

    def forward(
        self,
        tgt: Tensor[B, D],
        memory: Tensor[B, D],
        tgt_mask: _Mask[B] = None,
        memory_mask: _Mask[B] = None,
        tgt_key_padding_mask: _Mask[B] = None,
        memory_key_padding_mask: _Mask[B] = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor[B, D]:
        return self._blocks(
            tgt,
            partial(_attend, self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            partial(_attend, self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal),
        )


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: _Function | None) -> None:
        check_positive(type(self).__name__, num_layers=num_layers)
        self.layers = [deepcopy(layer) for _ in range(num_layers)]
        self.num_layers, self.norm = num_layers, norm

    def _run(self, x: AnyTensor, *arguments: Any) -> AnyTensor:
        for layer in self.layers:
            x = layer(x, *arguments)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of a layer, and then a norm. The last two options tune PyTorch's own kernels, and have no effect."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: _Function | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self, src: Tensor[B, D], mask: _Mask[B] = None, src_key_padding_mask: _Mask[B] = None, is_causal: bool = False
    ) -> Tensor[B, D]:
        return self._run(src, mask, src_key_padding_mask, is_causal)


class TransformerDecoder(_Stack):
    """Copies of a layer, and then a norm."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: _Function | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor[B, D],
        memory: Tensor[B, D],
        tgt_mask: _Mask[B] = None,
        memory_mask: _Mask[B] = None,
        tgt_key_padding_mask: _Mask[B] = None,
        memory_key_padding_mask: _Mask[B] = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor[B, D]:
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        return self._run(tgt, memory, *masks, tgt_is_causal, memory_is_causal)


class Transformer(Module):
    """An encoder and a decoder, each of which ends with a norm."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | _Function = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        options = (d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias)
        norm = partial(LayerNorm, d_model, layer_norm_eps, bias=bias)
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self.encoder = custom_encoder or TransformerEncoder(
            TransformerEncoderLayer(*options), num_encoder_layers, norm()
        )
        self.decoder = custom_decoder or TransformerDecoder(
            TransformerDecoderLayer(*options), num_decoder_layers, norm()
        )
        for parameter in self.parameters().values():
            if parameter.untrained and parameter.stored.ndim > 1:  # or the copies of a layer would start out equal
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor[B, D],
        tgt: Tensor[B, D],
        src_mask: _Mask[B] = None,
        tgt_mask: _Mask[B] = None,
        memory_mask: _Mask[B] = None,
        src_key_padding_mask: _Mask[B] = None,
        tgt_key_padding_mask: _Mask[B] = None,
        memory_key_padding_mask: _Mask[B] = None,
        src_is_causal: bool = False,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor[B, D]:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        result: Tensor[B, D] = self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        return result

    @staticmethod
    def generate_square_subsequent_mask(sz: Size) -> Tensor[Any, Any]:
        """-inf above the diagonal, and 0 elsewhere. `is_causal=True` does the same, and skips the hidden work."""
        return where(arange(sz) > arange(sz)[:, None], -math.inf, 0.0)
