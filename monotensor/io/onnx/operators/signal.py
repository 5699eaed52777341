"""Fourier transforms and the mel scale. A last axis of 2 holds the real and the imaginary part."""

import numpy as np

import monotensor as mt
from monotensor.io.onnx.arrays import dtype_of
from monotensor.io.onnx.registry import Int, Number, operator
from monotensor.io.onnx.values import Known
from monotensor.tensors.functions.operands import as_axis
from monotensor.tensors.tensor import AnyTensor


@operator("DFT", since=20)
def fourier(
    x: AnyTensor, length: Int | None = None, axis: Int = -2, *, inverse: int = 0, onesided: int = 0
) -> AnyTensor:
    axis, (real, *imaginary) = as_axis("DFT", axis, x.ndim), x.unbind(-1)
    z = mt.view_as_complex(x) if imaginary else real
    if inverse:
        return mt.fft.irfft(z, length, axis)[..., None] if onesided else mt.view_as_real(mt.fft.ifft(z, length, axis))
    if onesided and not imaginary:
        return mt.view_as_real(mt.fft.rfft(z, length, axis))
    spectrum = mt.view_as_real(mt.fft.fft(z, length, axis))
    return spectrum.narrow(axis, 0, spectrum.shape[axis] // 2 + 1) if onesided else spectrum


@operator("DFT")
def fourier_along_attribute(
    x: AnyTensor, length: Int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> AnyTensor:
    return fourier(x, length, axis, inverse=inverse, onesided=onesided)


@operator("STFT")
def short_time_fourier(
    signal: AnyTensor, step: Int, window: AnyTensor | None = None, length: Int | None = None, *, onesided: int = 1
) -> AnyTensor:
    signal = signal if signal.ndim == 3 else signal[..., None]
    size = length or int(signal.shape[1] if window is None else window.shape[0])
    frames = signal.unfold(1, size, step).mT
    return fourier(frames if window is None else frames * window[:, None], onesided=onesided)


@operator("MelWeightMatrix")
def mel_weights(
    bands: Int, length: Int, rate: Int, lowest: Number, highest: Number, *, output_datatype: int = 1
) -> Known:
    """A triangle for each band, whose corners are whole bins."""
    low, high = 2595 * np.log10(1 + np.array([lowest, highest]) / 700)
    hertz = 700 * (10 ** ((low + np.arange(bands + 2) * (high - low) / (bands + 2)) / 2595) - 1)
    edges, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    outer = np.where(
        bins < centre, (bins - left) / np.maximum(centre - left, 1), (right - bins) / np.maximum(right - centre, 1)
    )
    return Known.of(np.where(bins == centre, 1, outer.clip(0)).astype(dtype_of(output_datatype)))
