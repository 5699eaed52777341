"""Eager Fourier transforms, which are NumPy's."""

from typing import Any

import numpy as np

from monotensor.backends.ndarray.loops import Array


def fourier(real: Array, imag: Array | None = None, *, n: int, sign: int, keep: int, mirrored: bool) -> Any:
    x = real
    if imag is not None:
        x = np.empty(real.shape, np.result_type(real, np.complex64))
        x.real, x.imag = real, imag
    if mirrored:
        return np.fft.irfft(x, n, norm="forward")[..., :keep]
    if sign > 0:
        x = np.fft.ifft(x, n, norm="forward")
    else:
        x = np.fft.rfft(x, n) if imag is None and keep <= n // 2 + 1 else np.fft.fft(x, n)
    return np.concatenate([x.real[..., :keep], x.imag[..., :keep]], -1)
