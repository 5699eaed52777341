"""The CPU backend: eager on NumPy and Numba, and the home of specialised native programs."""

from monotensor.backends.ndarray.backend import NdArray

__all__ = ["NdArray"]
