"""The operators, by family. Importing this package fills the registry."""

from monotensor.io.onnx.operators import (  # noqa: F401
    attention,
    control,
    detection,
    elementwise,
    indexing,
    linear,
    microsoft,
    microsoft_attention,
    microsoft_quantized,
    norms,
    quantized,
    random,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    signal,
    windows,
)

# These run as the functions by which the standard defines them.
DEFINED = (
    "BlackmanWindow",
    "CausalConvWithState",
    "CenterCropPad",
    "GeGLU",
    "GroupedMatMul",
    "HammingWindow",
    "HannWindow",
    "LinearAttention",
    "LogCumSumExp",
    "Pack",
    "SwiGLU",
    "Unpack",
)
