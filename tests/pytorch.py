"""Compares our layers and functions with PyTorch's. It is imported only when a comparison runs."""

from functools import partial

import numpy as np

import monotensor as mt
from tests.draws import normal
from tests.libraries import library
from tests.paths import EAGER, assert_matches, map_leaves


def torch_module():
    torch = library("torch")
    torch.manual_seed(0)
    return torch


def copy_state(theirs, ours):
    """Give both layers the same random values, once their keys and shapes are seen to agree."""
    torch, states = torch_module(), ours.states()
    assert list(states) == list(theirs.state_dict())
    for name, value in theirs.state_dict().items():
        value.add_(0.1 * torch.randn_like(value))  # or a bias that starts at 0 would go untested
        states[name].value = value.numpy()
    return theirs.eval(), ours.eval()


def twins(name, *args, **options):
    """PyTorch's layer and ours, in evaluation mode and with the same weights."""
    return copy_state(getattr(torch_module().nn, name)(*args, **options), getattr(mt.nn, name)(*args, **options))


def leaves(tree):
    return [x for item in tree for x in leaves(item)] if isinstance(tree, tuple | list) else [tree] * (tree is not None)


def assert_agree(path, theirs, ours, *arrays, tolerance=64):
    torch = torch_module()
    with torch.no_grad():
        want = [x.numpy() for x in leaves(theirs(*map_leaves(torch.tensor, arrays)))]
    got = path(lambda *inputs: leaves(ours(*inputs)), *arrays)
    for number, (a, b) in enumerate(zip(got, want, strict=True)):
        assert_matches(a, b, tolerance, np.abs(b[np.isfinite(b)]).max(initial=1), f"result {number}")
    if path is EAGER:
        assert_gradients_agree(theirs, ours, *arrays, tolerance=16 * tolerance)


def assert_gradients_agree(theirs, ours, *arrays, tolerance=64):
    """By every float input, and by every parameter if they are layers. Ours may be finite where PyTorch's is not."""
    torch, places = torch_module(), [at for at, x in enumerate(arrays) if x.dtype.kind == "f"]
    parameters = ours.parameters() if isinstance(ours, mt.nn.Module) and hasattr(theirs, "get_parameter") else {}

    def loss(home, function, *inputs):
        results = [y for y in leaves(function(*inputs)) if "float" in str(y.dtype)]
        return sum((home.where(y.isfinite(), y, 0) * home.tensor(normal(*y.shape, seed=9))).sum() for y in results)

    inputs = [torch.tensor(x, requires_grad=at in places) for at, x in enumerate(arrays)]
    variables = [*map(getattr(theirs, "get_parameter", None), parameters), *[inputs[at] for at in places]]
    want = torch.autograd.grad(loss(torch, theirs, *inputs), variables, materialize_grads=True)
    by_state, by_input = mt.grad(partial(loss, mt, ours), parameters, argnums=places)(*map(mt.tensor, arrays))
    for name, a, b in zip([*parameters, *places], [*by_state.values(), *by_input], want, strict=True):
        a, b = a.numpy(), b.numpy()
        b = np.where(np.isfinite(b), b, a)
        assert_matches(a, b, tolerance, np.abs(b[np.isfinite(b)]).max(initial=1), f"the gradient by {name}")
