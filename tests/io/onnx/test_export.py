"""Exported models, run in ONNX Runtime."""

import numpy as np
import pytest

import monotensor as mt
from benchmarks import models
from monotensor import nn
from monotensor.testing import all_cases
from monotensor.testing.comparison import check_result
from tests.draws import normal
from tests.libraries import library


def exported(function, *specs, **options):
    library("ndonnx")
    model = mt.export_onnx(function, *specs, **options)
    library("onnx").checker.check_model(model, full_check=True)
    session = library("onnxruntime").InferenceSession(model.SerializeToString())
    return session, lambda *arrays: session.run(
        None, dict(zip([x.name for x in session.get_inputs()], arrays, strict=True))
    )


@pytest.mark.parametrize(
    ("make", "shape", "others"),
    [
        (lambda: models.mlp(20, 32, 5), ("batch", 20), [(1, 20), (7, 20), (0, 20)]),
        (models.cnn, ("batch", 1, 28, 28), [(1, 1, 28, 28), (3, 1, 28, 28)]),
        (lambda: models.encoder(32, 4, 2), ("batch", "seq", 32), [(1, 9, 32), (3, 1, 32)]),
        (lambda: models.recurrent("LSTM", 3, 5, bidirectional=True), ("a", "b", 3), [(4, 2, 3), (1, 1, 3)]),
    ],
    ids=["mlp", "cnn", "transformer", "lstm"],
)
def test_models_run_at_any_size(make, shape, others):
    model = make()
    session, run = exported(model, mt.Spec(shape))
    assert session.get_inputs()[0].shape == list(shape)
    for each in others:
        np.testing.assert_allclose(run(normal(*each))[0], model.eval()(mt.tensor(normal(*each))), atol=2e-5)


def test_control_flow_and_names(tmp_path):
    def function(x, limit):
        total, sums = mt.scan(lambda total, row: (total + row, total), mt.zeros(2), x, reverse=True)
        grown = mt.while_loop(lambda y: y.sum() < limit, lambda y: y * 2, total.abs())
        return {"sums": sums, "chosen": mt.cond(limit > 10, lambda: grown, lambda: -grown), "same": x}

    session, run = exported(function, mt.Spec(("n", 2)), mt.Spec(()), path=tmp_path / "f.onnx")
    assert [(x.name, x.shape) for x in session.get_outputs()][:2] == [
        ("result['sums']", ["n", 2]),
        ("result['chosen']", [2]),
    ]
    for arrays in ((normal(4, 2), np.array(50, "float32")), (normal(1, 2), np.array(0, "float32"))):
        for got, want in zip(run(*arrays), function(*map(mt.tensor, arrays)).values(), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-6)
    assert [file.name for file in tmp_path.iterdir()] == ["f.onnx"]


def test_written_state_goes_in_and_out():
    class Counter(nn.Module):
        def __init__(self):
            self.count = mt.State(np.zeros(2, "float32"))

        def forward(self, x):
            self.count.value = self.count.value + x
            return 2 * self.count.value

    session, run = exported(Counter(), mt.Spec((2,)))
    assert [x.name for x in (*session.get_inputs(), *session.get_outputs())] == [
        "x",
        "state.count",
        "result",
        "next.count",
    ]
    assert np.array(run(*np.ones((2, 2), "float32"))).tolist() == [[4, 4], [2, 2]]


def test_complex_values_are_pairs():
    _, run = exported(lambda z: mt.fft.fft(z * z), mt.Spec(("n", 6), "complex64"))
    z = normal(2, 6, 2).view(np.complex64)[..., 0]
    np.testing.assert_allclose(run(normal(2, 6, 2))[0].view(np.complex64)[..., 0], np.fft.fft(z * z), atol=1e-5)


def test_what_onnx_lacks_is_refused_and_writes_nothing(tmp_path):
    library("ndonnx")
    for function in (lambda x: mt.atan2(x, x), lambda x: x.cummax(0)):
        with pytest.raises(mt.BackendError, match="ndonnx"):
            mt.export_onnx(function, mt.Spec(("n",)), path=tmp_path / "f.onnx")
    assert not list(tmp_path.iterdir())


def test_the_backend_builds_on_an_argument():
    ndx = library("ndonnx")
    y = mt.asarray(argument := ndx.argument(shape=(3,), dtype=ndx.float32)).softmax()
    with pytest.raises(mt.BackendError, match="depends on an input"):
        y.numpy()
    session = library("onnxruntime").InferenceSession(ndx.build({"x": argument}, {"y": y.native}).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"x": normal(3)})[0], mt.softmax(normal(3)), rtol=1e-6)


def _sampled_cases():
    for number, (name, case) in enumerate(list(all_cases().items())[::4]):
        yield pytest.param(case, id=name, marks=() if number % 8 == 0 else pytest.mark.full)


@pytest.mark.parametrize("case", list(_sampled_cases()))
def test_op_cases_export_with_free_sizes(case):
    function = case.bind([mt.tensor(array) for array in case.arrays(case.sizes[0])])
    try:
        _, run = exported(function, *[mt.Spec(x.shape, x.dtype) for x in case.operands if not x.weight])
    except mt.BackendError as error:
        assert error.message.startswith(("ndonnx cannot do", "ndonnx has no"))
        return
    for sizes in case.sizes[:5]:
        arrays = case.arrays(sizes)
        got = run(*[array for array, x in zip(arrays, case.operands, strict=True) if not x.weight])
        check_result(0, case, sizes, arrays, tuple(got))
