"""Losses and distances against PyTorch, at the ends of the range, and their errors."""

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from monotensor.testing.references import log_softmax, sigmoid, softmax
from tests.draws import normal
from tests.pytorch import assert_agree, torch_module, twins

X, Y, SIGNS = normal(7, 19) * 3, normal(7, 19, seed=1), np.float32([1, -1, -1, 1, 1, -1, 1])
LABELS, WEIGHT = np.array([3, 18, -100, 0, 3, 7, 11]), abs(normal(19))
IMAGE, PIXELS = normal(2, 19, 3, 5), np.arange(30).reshape(2, 3, 5) % 19
FRAMES = log_softmax(normal(9, 4, 6), -1).astype("float32")
WORDS, FRAME_COUNTS, LENGTHS = np.array([[1, 1, 2], [4, 0, 0], [0, 0, 0], [3, 3, 3]]), [9, 5, 3, 4], [3, 1, 0, 3]
COUNTS = (np.array(FRAME_COUNTS), np.array(LENGTHS))
CLASSES = [{}, {"weight": WEIGHT}, {"label_smoothing": 0.2}, {"weight": WEIGHT, "label_smoothing": 0.2}]

CASES = [
    *[("CrossEntropyLoss", x, data) for x in CLASSES for data in [(X, LABELS), (X, softmax(Y, 1)), (X[0], LABELS[0])]],
    ("CrossEntropyLoss", {**CLASSES[3], "ignore_index": 4}, (IMAGE, PIXELS)),
    ("CrossEntropyLoss", CLASSES[3], (IMAGE, softmax(-IMAGE, 1))),
    ("CrossEntropyLoss", {}, (X, np.full(7, -100))),
    ("NLLLoss", {}, (X, LABELS)),
    ("NLLLoss", {"weight": WEIGHT, "ignore_index": 0}, (IMAGE, PIXELS)),
    *[(name, {}, (X, Y)) for name in ("MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss")],
    *[("SmoothL1Loss", {"beta": beta}, (X, Y)) for beta in (0.0, 2.5)],
    ("HuberLoss", {"delta": 2.5}, (X, Y)),
    ("BCELoss", {"weight": WEIGHT}, (sigmoid(X), sigmoid(Y))),
    ("BCELoss", {}, (np.float32([0, 0, 1, 1]), np.float32([0, 1, 0, 1]))),
    ("BCEWithLogitsLoss", {}, (X * 30, sigmoid(Y))),
    ("BCEWithLogitsLoss", {"weight": WEIGHT, "pos_weight": WEIGHT[::-1].copy()}, (X, sigmoid(Y))),
    ("KLDivLoss", {}, (X, np.maximum(Y, 0))),
    ("KLDivLoss", {"log_target": True}, (X, Y)),
    ("KLDivLoss", {"reduction": "batchmean"}, (X, abs(Y))),
    ("PoissonNLLLoss", {}, (Y, abs(X))),
    ("PoissonNLLLoss", {"log_input": False, "full": True}, (abs(Y), abs(X).round())),
    ("CosineEmbeddingLoss", {"margin": -0.1}, (X, Y, SIGNS)),
    ("CosineEmbeddingLoss", {}, (X[0], Y[0], SIGNS[0])),
    ("MarginRankingLoss", {"margin": 0.5}, (X[:, 0], Y[:, 0], SIGNS)),
    *[("TripletMarginLoss", options, (X, Y, Y * Y)) for options in ({}, {"p": 3, "swap": True, "margin": 2.0})],
    *[("CTCLoss", {"zero_infinity": zero}, (FRAMES, WORDS, *COUNTS)) for zero in (False, True)],
    ("CTCLoss", {"blank": 5, "zero_infinity": True}, (FRAMES, np.array([1, 1, 0, 4, 3, 2, 3]), *COUNTS)),
    ("CTCLoss", {}, (FRAMES[:, 0], WORDS[0], np.array(8), np.array(3))),
]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize(("name", "options", "arrays"), CASES, ids=[case[0] for case in CASES])
def test_losses(path, name, options, arrays):
    def every_reduction(home):
        given = {key: home.tensor(x) if isinstance(x, np.ndarray) else x for key, x in options.items()}
        layers = [getattr(home.nn, name)(**{"reduction": each} | given) for each in ("none", "sum", "mean")]
        # PyTorch's gradient of the CTC loss is right only after it has gone through a log-softmax.
        return lambda x, *rest: [layer(x.log_softmax(-1) if name == "CTCLoss" else x, *rest) for layer in layers]

    assert_agree(path, every_reduction(torch_module()), every_reduction(mt), *map(np.array, arrays), tolerance=16)


@pytest.mark.full
def test_distances(path):
    def function(home):
        return lambda x, y: [
            *[home.normalize(x, p, axis) for p, axis in ((2, 1), (1, 0), (3.5, -1), (np.inf, 1))],
            *[home.cosine_similarity(a, b, axis) for a, b, axis in ((x, y, 0), (x[:, None], y, -1), (x, y[:, :1], 1))],
            home.cosine_similarity(x, y[0]),
            home.pairwise_distance(x, y),
        ]

    x = X * (np.arange(7) > 0)[:, None].astype("float32")
    assert_agree(path, function(torch_module().nn.functional), function(nn), x, Y)
    assert_agree(path, *twins("CosineSimilarity", 0), x, Y)
    assert_agree(path, *twins("PairwiseDistance", 1, keepdim=True), x, Y)


def test_extreme_logits(path):
    def function(x):
        return [
            nn.cross_entropy(x, mt.tensor([1, 0]), reduction="none"),
            nn.cross_entropy(x, mt.tensor([[0.0, 1], [1, 0]]), reduction="none"),
            nn.cross_entropy(x, mt.tensor([-100, 0]), reduction="sum"),
            nn.binary_cross_entropy_with_logits(mt.tensor([-30.0, 1e30]), mt.tensor([0, 0]), reduction="none"),
        ]

    got = path(function, np.float32([[-30000, -30001], [5, -np.inf]]))
    for ours, want in zip(got, [[1.3132616, 0], [1.3132616, 0], 0, [np.exp(-30), 1e30]], strict=True):
        np.testing.assert_allclose(ours, want, rtol=1e-6)


@pytest.mark.parametrize("label", [19, -1])
def test_a_label_that_is_no_class_is_an_error(path, label):
    with pytest.raises(mt.BoundsError):
        path(lambda x, labels: nn.cross_entropy(x, labels), X[:2], np.array([0, label]))


@pytest.mark.parametrize(
    ("error", "text", "mistake"),
    [
        (mt.ShapeError, r"\(7,\), not \(7, 1\)", lambda: nn.cross_entropy(X, LABELS[:, None])),
        (mt.DTypeError, "must be integers", lambda: nn.cross_entropy(X, SIGNS)),
        (mt.ShapeError, "weight", lambda: nn.cross_entropy(X, LABELS, SIGNS)),
        (mt.BoundsError, "0 to 18, but one is -100", lambda: nn.nll_loss(X, LABELS, ignore_index=0)),
        (mt.Error, "label_smoothing", lambda: nn.cross_entropy(X, LABELS, label_smoothing=2)),
        (mt.Error, "reduction", lambda: nn.cross_entropy(X, LABELS, reduction="average")),
        (mt.ShapeError, "target of mse_loss", lambda: nn.mse_loss(X[:, :1], SIGNS)),
        (mt.ShapeError, "weight", lambda: nn.binary_cross_entropy_with_logits(X, Y, pos_weight=SIGNS)),
        (mt.Error, "above 0", lambda: nn.huber_loss(X, Y, delta=0)),
        (mt.BoundsError, "input_lengths", lambda: nn.ctc_loss(FRAMES[:8], WORDS, FRAME_COUNTS, LENGTHS)),
        (mt.BoundsError, "target_lengths", lambda: nn.ctc_loss(FRAMES, WORDS[:, :2], FRAME_COUNTS, LENGTHS)),
        (mt.BoundsError, "targets", lambda: nn.ctc_loss(FRAMES, -WORDS, FRAME_COUNTS, LENGTHS)),
        (mt.BoundsError, "blank", lambda: nn.ctc_loss(FRAMES, WORDS, FRAME_COUNTS, LENGTHS, 6)),
        (mt.ShapeError, "input_lengths", lambda: nn.ctc_loss(FRAMES, WORDS, [9], LENGTHS)),
    ],
)
def test_errors(error, text, mistake):
    with pytest.raises(error, match=text):
        mistake()
