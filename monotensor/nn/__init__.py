"""Layers and activations, written as plain generic model code. Arguments and parameter names follow PyTorch."""

from monotensor.nn.activations import GELU, ReLU, Sigmoid, SiLU, Tanh, gelu, relu, silu, softplus
from monotensor.nn.layers import Embedding, LayerNorm, Linear, Sequential, linear
from monotensor.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from monotensor.tensors.functions.elementwise import sigmoid, tanh
from monotensor.tensors.functions.neural import layer_norm, log_softmax, softmax
from monotensor.tensors.module import Module

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "Module",
    "RNNCell",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
