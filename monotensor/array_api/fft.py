"""The standard's `fft` extension: `mt.fft`, with `device` for our backend."""

from monotensor.array_api.creation import Device
from monotensor.tensors import fft as _ours
from monotensor.tensors.dtypes import DType
from monotensor.tensors.tensor import AnyTensor

globals().update({name: getattr(_ours, name) for name in _ours.__all__})


def fftfreq(n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: Device = None) -> AnyTensor:
    return _ours.fftfreq(n, d, dtype, device)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: Device = None) -> AnyTensor:
    return _ours.rfftfreq(n, d, dtype, device)
