"""Runs the table of op cases, and the rules that no table can hold, on any backend."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import monotensor as mt
from monotensor.tensors.selection import BackendLike
from monotensor.tensors.tensor import AnyTensor
from monotensor.testing.comparison import assert_matches, check_result
from monotensor.testing.operands import Array, Case


@dataclass
class Report:
    """The names of the cases that passed, and the message of each one that was refused with a `BackendError`."""

    passed: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"{len(self.passed)} passed, {len(self.refused)} refused"


def all_cases() -> dict[str, Case]:
    """The op table, by names such as "elementwise: exp float32"."""
    with mt.use_backend("ndarray"):  # some cases make layers
        from monotensor.testing.cases import FAMILIES

    return {f"{family}: {case.name}": case for family, cases in FAMILIES.items() for case in cases}


def _values(x: AnyTensor | tuple[AnyTensor, ...], backend: mt.Backend) -> Array:
    if isinstance(x, tuple):
        return tuple(_values(each, backend) for each in x)
    values = x.compute().numpy()
    if (x.backend, x.dtype, x.shape) != (backend, values.dtype, values.shape):
        held = f"{values.dtype}{values.shape} on {backend}"
        raise AssertionError(f"a result says that it is {x.dtype}{x.shape} on {x.backend}, but should be {held}")
    return values


def check_case(backend: BackendLike, case: Case, sizes: slice = slice(None), slack: float = 0) -> None:
    """Run one case at a slice of its sizes, and raise `AssertionError` if it is off by more than `slack` extra ulps."""
    home = mt.get_backend(backend)
    for each in case.sizes[sizes]:
        arrays = case.arrays(each)
        with mt.use_backend(home):
            operands = [mt.tensor(array) for array in arrays]
            got = _values(case.function(*operands), home)
        check_result(slack, case, each, arrays, got)
        for operand, array in zip(operands, arrays, strict=True):
            assert_matches(_values(operand, home), array, label=f"an operand of {case.name}, afterwards")


def _refuses(what: str, attempt: Callable[[], AnyTensor]) -> None:
    try:
        attempt().compute().numpy()
    except IndexError:
        return
    raise AssertionError(f"{what} must be an IndexError")


def _bounds() -> None:
    x, three = mt.arange(3.0), mt.tensor([3])
    _refuses("an index past the end", lambda: x[three])
    _refuses("an index before the start", lambda: x[-1 - three])
    _refuses("the index 2**64 - 1", lambda: x[mt.tensor([2**64 - 1], "uint64")])
    _refuses("an update past the end", lambda: x.at[three].add(1))
    _refuses("a negative offset", lambda: mt.dynamic_slice(x, mt.tensor(-1), 1))
    _refuses("a slice that ends too late", lambda: mt.dynamic_update_slice(x, x[:2], mt.tensor(2)))


def _same_as_ndarray(name: str, function: Callable[[], AnyTensor], tolerance: float) -> None:
    got = function().compute().numpy()
    with mt.use_backend("ndarray"):
        assert_matches(got, function().numpy(), tolerance, 1, name)


def _draws() -> AnyTensor:
    kept = mt.random.state.value
    try:
        mt.random.seed(7)
        return mt.concat([mt.random.uniform((9,)), mt.random.integers(0, 1000, (9,))])
    finally:
        mt.random.state.value = kept


def _transformed() -> AnyTensor:
    def loss(row: AnyTensor) -> AnyTensor:
        return (row[::-1].tanh() @ row.softmax()) + row[mt.tensor([0, 0])].sum()

    gradients: AnyTensor = mt.jit(mt.vmap(mt.grad(loss)))(mt.arange(6.0).reshape(2, 3) / 4)
    return gradients


def _long_sum() -> None:
    total = mt.full((500_000, 2), 0.3).sum(0).compute().numpy()
    assert_matches(total, np.full(2, 150_000, total.dtype), 80, label="a long sum")


def _copies() -> None:
    array = np.zeros(3, np.float32)
    x = mt.tensor(array)
    array[0] = x.compute().numpy()[1] = 1
    assert_matches(x.compute().numpy(), np.zeros(3, np.float32), label="a tensor whose array was written to")
    json.dumps(x.backend.metadata())


_CONTRACT: dict[str, Callable[[], None]] = {
    "contract: bounds": _bounds,
    "contract: copies": _copies,
    "contract: long sums": _long_sum,
    "contract: random stream": partial(_same_as_ndarray, "the random stream", _draws, 0),
    "contract: transforms": partial(_same_as_ndarray, "jit(vmap(grad(f)))", _transformed, 16),
}


def _run(backend: BackendLike, checks: Iterable[tuple[str, Callable[[], None]]], refusals: bool) -> Report:
    report, failures = Report(), []
    for name, check in checks:
        try:
            with mt.use_backend(backend):
                check()
            report.passed.append(name)
        except Exception as error:
            if refusals and isinstance(error, mt.BackendError):
                report.refused[name] = error.message
            else:
                failures.append((name, error))
    if failures:
        lines = [f"  {name}: {type(error).__name__}: {str(error).partition(chr(10))[0]}" for name, error in failures]
        raise AssertionError("\n".join([f"{len(failures)} failed, {report}", *lines])) from failures[0][1]
    return report


def check_contract(backend: BackendLike, refusals: bool = False) -> Report:
    """Check indices out of range, copies, long sums, the random stream and the transforms."""
    return _run(mt.get_backend(backend), _CONTRACT.items(), refusals)


def check_backend(
    backend: BackendLike, only: str = "", sizes: slice = slice(None), slack: float = 0, refusals: bool = False
) -> Report:
    """Run the whole suite, or the checks whose names contain `only`. One `AssertionError` lists all that fail.

    `sizes` picks among each case's sizes. `slack` is added to the ulps that each case allows. With `refusals`, a
    `BackendError` is no failure.
    """
    home = mt.get_backend(backend)
    checks = _CONTRACT | {name: partial(check_case, home, case, sizes, slack) for name, case in all_cases().items()}
    chosen = [(name, check) for name, check in checks.items() if only in name]
    if not chosen:
        raise mt.OptionError(f"no check has {only!r} in its name; all_cases() lists them")
    return _run(home, chosen, refusals)
