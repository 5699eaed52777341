"""What a port needs: every tensor operation of Burn, PyTorch's meaning under its names, and errors that help."""

from operator import attrgetter

import numpy as np
import pytest

import monotensor as mt
from tests.paths import assert_matches

# The methods of Burn 0.22's FloatTensorOps, IntTensorOps and BoolTensorOps, without scalar and gradient variants.
SAME_NAME = """
    zeros ones full empty add clamp remainder matmul cross neg permute flip reshape gather scatter_add scatter
    scatter_nd gather_nd equal not_equal greater greater_equal sum prod mean cumsum cumprod cummin cummax exp log log1p
    sqrt hypot abs cos sin tan cosh sinh tanh acos acosh asin asinh atan atanh atan2 round floor ceil trunc erf cat
    argmax topk argmin max min any all sign sort argsort unfold square arange bitwise_and bitwise_or bitwise_xor
    bitwise_not bitwise_left_shift bitwise_right_shift argwhere
"""
RENAMED = """
    from_data:tensor random:random.uniform,random.normal,random.bernoulli,random.integers into_data:Tensor.numpy
    to_device:Tensor.to into_int:astype into_float:astype cast:astype repeat_dim:tile clamp_min:clip clamp_max:clip
    sub:subtract mul:multiply div:divide,floor_divide recip:reciprocal transpose:matrix_transpose swap_dims:swapaxes
    select:index_select select_add:index_add select_assign:index_copy slice:Tensor.__getitem__ slice_assign:Tensor.at
    mask_where:where mask_fill:masked_fill mask_select:masked_select lower:less lower_equal:less_equal
    detach:stop_gradient sum_dim:sum prod_dim:prod mean_dim:mean powf:pow powi:pow argtopk:topk topk_with_indices:topk
    max_dim:max max_dim_with_indices:max,argmax min_dim:min min_dim_with_indices:min,argmin max_abs:abs,max
    max_abs_dim:abs,max any_dim:any all_dim:all expand:broadcast_to sort_with_indices:sort,argsort
    grid_sample_2d:nn.grid_sample is_nan:isnan is_inf:isinf arange_step:arange scatter_or:scatter_add
    select_or:index_add not:logical_not and:logical_and or:logical_or xor:logical_xor
"""
BURN = {name: name for name in SAME_NAME.split()} | dict(pair.split(":") for pair in RENAMED.split())


def test_every_tensor_operation_of_burn_has_a_public_function():
    for name in {name for names in BURN.values() for name in names.split(",")}:
        assert name.split(".")[0] in mt.__all__ and attrgetter(name)(mt), name


REDUCTIONS = [(how, own) for how in ("sum", "prod", "mean", "amax", "amin") for own in (True, False)]


@pytest.mark.parametrize(
    "use",
    [
        lambda xp, x, i: x.gather(0, i),
        lambda xp, x, i: x.scatter_add(1, i, x),
        lambda xp, x, i: (x > 0).scatter_add(1, i, x < 0),
        lambda xp, x, i: xp.stack([x.scatter_reduce(1, i, x, how, include_self=own) for how, own in REDUCTIONS]),
        lambda xp, x, i: x.index_fill(1, i[0], 2).index_add(0, i[1], x[:3]),
        lambda xp, x, i: x.narrow(1, -4, 3).unflatten(0, (-1, 2)).unsqueeze(1).expand(2, -1, 5, -1, -1),
        lambda xp, x, i: xp.cat([*x.chunk(4, 1)[::-1], x.unbind(1)[2][:, None]], 1),
        lambda xp, x, i: x.topk(2, 0, largest=False)[1],
        lambda xp, x, i: xp.diag_embed(x, -1),
        lambda xp, x, i: xp.lerp(x, x * x, x.sigmoid()),
        lambda xp, x, i: xp.bucketize(x, xp.linspace(-1, 1, 5), right=True),
        lambda xp, x, i: xp.searchsorted(x.abs().cumsum(1), x + 2),
        lambda xp, x, i: xp.searchsorted(x.abs().tile((5,)).cumsum(1), x * 9),
    ],
)
def test_pytorchs_names_keep_their_meaning(use):
    torch = pytest.importorskip("torch")
    arrays = np.random.default_rng(0).standard_normal((4, 6), "float32"), np.array([[3, 0, 0], [1, 2, 1]])
    assert_matches(use(mt, *map(mt.tensor, arrays)).numpy(), use(torch, *map(torch.tensor, arrays)).numpy(), 4, 1)


X, INDEX = mt.zeros((2, 3)), mt.zeros((2, 3), "int64")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: INDEX.at[0].set(0.5), "cannot write float32 values"),
        (lambda: X.at[0].set(X), "cannot broadcast"),
        (lambda: X[X[0] > 0], "mask of shape"),
        (lambda: X.at[X[0] > 0].set(1), "mask of shape"),
        (lambda: X.repeat(2, 1), r"x\.tile"),
        (lambda: mt.pad(X, (1, 1, 2, 2)), "a pair for each"),
        (lambda: mt.pad(X, -1), "not negative"),
        (lambda: mt.pad(X, 1, "mirror"), "reflect"),
        (lambda: mt.pad(X[:0], 1, "edge"), "empty axis"),
        (lambda: mt.einsum("ij,jk", X, X), "'j' must have one size"),
        (lambda: mt.einsum("ijk", X), "rank 2"),
        (lambda: mt.einsum("ij->k", X), "come from an operand"),
        (lambda: mt.tensordot(X, X, 1), "equal sizes"),
        (lambda: mt.cross(X, X, 0), "size 3"),
        (lambda: X.gather(0, INDEX[0]), "rank"),
        (lambda: X.scatter(0, INDEX, X[:1]), "covers the indices"),
        (lambda: X.topk(4), "top 4 of 3"),
        (lambda: X.narrow(1, 2, 2), "do not lie"),
        (lambda: X.unfold(1, 2, 0), "step of at least 1"),
        (lambda: X.masked_select(X), "mask != 0"),
        (lambda: X.norm("fro"), "ord=2"),
        (lambda: mt.dynamic_slice(X, (0, 0), 1), "one size for each"),
        (lambda: mt.fft.rfft(X * 1j), "takes a real tensor"),
        (lambda: mt.fft.rfft(X, norm="unit"), "ortho"),
        (lambda: mt.random.integers(3, 3), "low < high"),
        (lambda: mt.random.integers(3, (2, 2)), "bounds first"),
        (lambda: mt.random.uniform(2, X), "cannot broadcast"),
        (lambda: mt.random.normal(2, dtype="int32"), "integers"),
        (lambda: mt.attention(X, X, X, dropout=2), "probability"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(mt.Error, match=message):
        call()


def test_membership_looks_at_every_element():
    assert (3 in mt.arange(6).reshape(2, 3), 6 in mt.arange(6).reshape(2, 3)) == (True, False)
