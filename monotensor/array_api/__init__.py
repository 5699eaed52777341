"""The main namespace of the array API standard, which `x.__array_namespace__()` gives."""
# ruff: noqa: F401

import math as _math

import monotensor as _mt
from monotensor.array_api import fft
from monotensor.array_api.creation import arange, eye, full, full_like, linspace, ones, ones_like, zeros, zeros_like
from monotensor.array_api.functions import (
    broadcast_arrays,
    broadcast_shapes,
    concat,
    cumulative_prod,
    cumulative_sum,
    expand_dims,
    isin,
    moveaxis,
    nextafter,
    permute_dims,
    positive,
    prod,
    reshape,
    searchsorted,
    sum,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from monotensor.array_api.types import Info, astype, can_cast, finfo, iinfo, isdtype, result_type
from monotensor.tensors.dtypes import bool_ as bool

__array_api_version__ = "2024.12"
__array_namespace_info__ = Info

e, inf, nan, pi, newaxis = _math.e, _math.inf, _math.nan, _math.pi, None
empty, empty_like = zeros, zeros_like

_AS_OURS = """
    abs acos acosh add all any argmax argmin argsort asarray asin asinh atan atan2 atanh bitwise_and bitwise_invert
    bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor broadcast_to ceil clip complex64 complex128 conj
    copysign cos cosh count_nonzero diff divide equal exp expm1 flip float16 float32 float64 floor floor_divide
    from_dlpack greater greater_equal hypot imag int8 int16 int32 int64 isfinite isinf isnan less less_equal log log1p
    log2 log10 logaddexp logical_and logical_not logical_or logical_xor matmul matrix_transpose max maximum mean
    meshgrid min minimum multiply negative nonzero not_equal pow real reciprocal remainder repeat roll round sign
    signbit sin sinh sort sqrt square squeeze stack std subtract take take_along_axis tan tanh tensordot tile tril
    triu trunc uint8 uint16 uint32 uint64 unstack var vecdot where
"""
globals().update({name: getattr(_mt, name) for name in _AS_OURS.split()})


def __getattr__(name: str) -> object:
    if name != "bfloat16":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _mt.bfloat16
