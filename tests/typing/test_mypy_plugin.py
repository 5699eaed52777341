"""Holds what mypy infers to what the same code does when it runs. mypy runs once with the plugin, and once without."""

import os
import re
import runpy
import subprocess
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import monotensor as mt
from monotensor import nn
from monotensor.mypy_plugin.rules import FUNCTIONS
from monotensor.tensors.dtypes import kind_of

HERE = Path(__file__).parent
ROOT = Path(mt.__file__).parent.parent

# `f2` is a Float tensor of rank 2, and so on. Every axis has size 1, so only a rank or a kind can be wrong.
KINDS = {"f": ("Float", "float32"), "i": ("Int", "int32"), "b": ("Bool", "bool")}
TENSORS = {f"{letter}{rank}": (rank, *KINDS[letter]) for letter, rank in product(KINDS, range(5))}

OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>", "<", "<=", ">", ">="]
PAIRS = [("f1", "i3"), ("i2", "i0"), ("b2", "b1"), ("b0", "i1"), ("i2", "0.5"), ("2", "b1"), ("True", "i2")]
BINARY = """add subtract multiply divide floor_divide remainder pow maximum minimum atan2 hypot bitwise_and bitwise_or
bitwise_xor bitwise_left_shift bitwise_right_shift equal not_equal less less_equal greater greater_equal logical_and
logical_or logical_xor matmul""".split()  # noqa: SIM905
REDUCTIONS = ["sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "argmax", "argmin"]
KEYS = """0; -1, 0; :; 1:, ::2; None; ..., None; 0, ..., 0; (); 0, 0, 0, 0; :, :, :, :; i0 * 0; i2 * 0; :, [0, 0];
[[0]], :, i1 * 0; 0, None, i1 * 0; f1; f1.shape[0] - 1; np.int64(0); (0, 0); None, ..., 0, :"""
DTYPES = ["'int8'", "'bool'", "'float64'", "mt.uint8", "mt.float32", "np.int64", "np.bool_", "float", "i0.dtype"]
SINGLE = """-f1; -b1; abs(i2); b2.abs(); ~b2; ~f2; mt.negative(i1); mt.abs(f1); mt.sign(b1); mt.bitwise_invert(i1);
i2.exp(); f3.T; f3.mT; i2.isnan(); f1 * f2.shape[0]; i1 * np.float32(2); f1 + nn.relu(f3); [row for row in i3][0];
mt.where(b3, i1, 0); mt.where(f1, b2, True); mt.where(b1, 1, 0.5); i1.masked_fill(b2, 0.5); mt.masked_fill(i2, b1, 0);
i1.clip(0, 1); i1.clip(max=f2); mt.clip(i2, min=0.5); i2.softmax(); mt.log_softmax(f2, 2); mt.softmax(f0);
f3.sum((0, 2)); f3.sum([0]); f3.sum(()); f1.sum((0, 1)); mt.mean(f3, axis=(0, -1), keepdims=True);
f3.reshape(-1); f3.reshape(1, 1); f3.reshape((1, 1, 1, 1)); f3.reshape([1, 1]); f3.reshape(()); f3.reshape();
f3.reshape(i2.shape); f3.reshape(*i2.shape); f3.reshape(*f3.shape[:-1], 1, -1); f3.reshape((*i1.shape, 1));
f3.reshape(*f0.shape, 1); f3.reshape(*f1.shape); mt.reshape(i1, f3.shape[1:]); f1.broadcast_to((2, 2));
mt.broadcast_to(b0, 3); f3.permute(2, 0, 1); f3.transpose(0, 1); f3.transpose(); mt.permute_dims(f2, (1, 0));
f3.squeeze(0); f3.squeeze((0, 1)); mt.squeeze(f1, 1); f0.unsqueeze(); f2.unsqueeze(-3); mt.expand_dims(f2, 3);
f0.flatten(); f4.flatten(); f4.flatten(1); f4.flatten(1, 2); f4.flatten(-2); mt.flatten(f4, end=-2); f2.flatten(1, 0);
mt.concat([f2, i2]); mt.concat((i1, b1)); mt.concat([f1, f2]); mt.concat([f0, f0]); mt.concat([f2, f2], axis=2);
mt.concat([nn.relu(f2), f2]); mt.concat(f2.split(1)); mt.stack([f1, f1], 1); mt.stack([x + 1 for x in (i2, i2)]);
mt.stack([f1], 2); mt.stack([f2] * 2); f3.take(i2 * 0); f3.take(i2 * 0, 1); mt.take(f3, 0, axis=-1); f3.take(f1);
f3.take(b1); f1.take(0, 1); mt.take_along_axis(f2, i2 * 0); f2.bitcast('int32'); mt.bitcast(i1, mt.float32);
mt.astype(f1, 'int64'); mt.zeros(3); mt.zeros(()); mt.ones((2, 3)); mt.ones([2, 3], 'int8'); mt.zeros(f3.shape);
mt.full((2,), 1); mt.full(2, True); mt.full((2, 2), 1, 'float32'); mt.zeros_like(i2); mt.ones_like(f1, dtype=bool);
mt.full_like(b2, 1); mt.arange(3); mt.arange(0, 1, 0.5); mt.arange(3, dtype='float32'); mt.arange(f1.shape[0]);
mt.tensor(1); mt.tensor(0.5); mt.tensor([True]); mt.tensor([[1, 2.5]]); mt.tensor((1, 2)); mt.tensor(i3);
mt.tensor([[1]], 'float32'); nn.Embedding(2, 3)(i2); nn.Embedding(2, 3).forward(i0); nn.Linear(1, 2)(f3);
mt.reciprocal(i1); mt.sqrt(f1 * 1j); mt.rsqrt(b2); mt.exp(i0 + 1j); mt.expm1(f1); mt.log(i2); mt.log1p(f1); mt.log2(f3);
mt.log10(i1); mt.sin(f1); mt.cos(i1); mt.tan(f2); mt.sinh(f1); mt.cosh(f1); mt.tanh(i2); mt.asin(f1); mt.acos(f1);
mt.atan(f1); mt.asinh(f1); mt.acosh(f1); mt.atanh(f1); (f2 * 1j).abs(); (f2 * 1j).mean(0); i1.astype('complex64') / 2;
mt.eye(2); mt.eye(2, dtype='int8'); mt.logaddexp(i1, i2); mt.copysign(i1, 1); mt.lerp(i0, f1, f3); mt.fmod(i2, 2);
mt.isclose(f1, i2, 0.1); mt.allclose(f2, f2); mt.cross(f1.tile(3), i2.tile(3)); mt.kron(f1, i3); mt.outer(i1, i1);
i3.logsumexp(1); mt.norm(i3, 1, (0, 1)); i2.norm(keepdims=True); mt.median(i2); f2.count_nonzero(0); b2.cumsum(1);
mt.cumprod(f2); b2.cummax(0); mt.cummin(i3); f1.cumsum(1); mt.repeat(f3, 2); f3.repeat(2, axis=1); f3.diagonal();
f2.unfold(0, 1); mt.diag_embed(i1); f3.masked_select(b1); mt.argwhere(f3); mt.one_hot(i2 * 0, 2); mt.one_hot(f1, 2);
f1.tile(2, 2); mt.tile(f3, (2,)); f2.unflatten(0, (1, 1, 1)); f1.expand(2, -1); f3.amax(0); mt.cat([f2, i2]);
f2.at[0].set(1); f2.argsort(); i2.topk(1)[1]"""


def listed(text):
    return [item.strip() for item in text.split(";")]


EXACT = [
    *(f"{a} {operator} {b}" for operator, (a, b) in product(OPERATORS, PAIRS)),
    *(f"{a} {operator} {b}" for operator, (a, b) in product(["==", "!="], PAIRS) if a in TENSORS),
    *(f"mt.{name}({a}, {b})" for name, (a, b) in product(BINARY, PAIRS[:3])),
    *(f"f{a} @ i{b}" for a, b in product(range(5), repeat=2)),
    *(f"{letter}3.{name}(1)" for name, letter in product(REDUCTIONS, KINDS)),
    *(f"mt.{name}(i2, {rest})" for name, rest in product(REDUCTIONS, ["", "-1, True", "keepdims=True", "axis=2"])),
    *(f"f3[{key}]" for key in listed(KEYS)),
    *(f"f2.astype({dtype})" for dtype in DTYPES),
    *listed(SINGLE),
]

# `x` and `ids` have the generic rank `D`. Each expression comes with the rank that must be inferred for it.
GENERIC = {
    **dict.fromkeys(listed("x + x; 2 * x; x - f0; x > 0; x @ f2; f2 @ x; x.sum(-1, keepdims=True); x[..., :1]"), "D"),
    **dict.fromkeys(listed("x[0, None]; f1[ids]; f3.take(ids); mt.concat([x, x]); mt.zeros(x.shape)"), "D"),
    **dict.fromkeys(listed("x.flatten().reshape(x.shape); x + nn.relu(x); mt.where(ids > 0, x, 0)"), "D"),
    **dict.fromkeys(listed("x + f1; x @ x; x @ f3; x.sum(0); x[0]; x.unsqueeze(); f3.squeeze(); f2[ids]"), "Any"),
    **dict.fromkeys(listed("nn.Embedding(2, 3)(ids); mt.stack([x]); x.flatten(-2); f1 + np.ones(1)"), "Any"),
    "x.sum()": "0",
    "x.flatten()": "1",
    "x.flatten(1)": "2",
    "x.reshape(1, 1, -1)": "3",
}


def check(folder, files, plugin):
    """mypy's messages by file name and line. The package is found as an installed one is, through `py.typed`."""
    (folder / "mypy.ini").write_text("[mypy]\nstrict = True\n" + "plugins = monotensor.mypy_plugin\n" * plugin)
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--config-file",
        "mypy.ini",
        "--no-error-summary",
        "--tb",
        *map(str, files),
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode in (0, 1) and not result.stderr, result.stdout + result.stderr
    messages = defaultdict(list)
    for line in result.stdout.splitlines():
        path, number, text = re.fullmatch(r"(.+?):(\d+): (.*)", line).groups()
        messages[Path(path).name, int(number)].append(text)
    return messages


def documented():
    return "\n\n".join(re.findall(r"```python\n(.*?)```", (HERE.parents[1] / "docs/typing.md").read_text(), re.DOTALL))


PARAMETERS = ", ".join(f"{name}: Tensor[B, {rank}, mt.{kind}]" for name, (rank, kind, _) in TENSORS.items())
HEADER = [
    "import numpy as np",
    "import monotensor as mt",
    "from monotensor import B, D, Tensor, nn",
    f"def cases({PARAMETERS}, x: Tensor[B, D], ids: Tensor[B, D, mt.Int]) -> None:",
]
LINES = {expression: line for line, expression in enumerate(dict.fromkeys([*EXACT, *GENERIC]), len(HEADER) + 1)}


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    (folder / "cases.py").write_text("\n".join([*HEADER, *(f"    reveal_type({case})" for case in LINES)]))
    (folder / "documented.py").write_text(documented())
    samples = [HERE / name for name in ("encoder.py", "mistakes.py", "modules.py")]
    return check(folder, ["cases.py", "documented.py", *samples], plugin=True)


def inferred(messages, expression):
    """The backend, rank and kind that mypy gives, or `None` where it reports an error."""
    texts = messages["cases.py", LINES[expression]]
    if any(text.startswith("error") for text in texts):
        return None
    found = re.search(r"Tensor\[(\w+)\S*, (?:Literal\[)?(\w+)\S*, (?:[\w.]+\.)?(\w+)\]", texts[-1])
    return found.groups() if found else (None, texts[-1], None)


def computed(expression, generic_rank=2):
    """The rank and kind at run time, or `None` where it raises."""
    scope = {name: mt.ones((1,) * rank, dtype) for name, (rank, _, dtype) in TENSORS.items()}
    scope |= {"mt": mt, "nn": nn, "np": np, "x": scope[f"f{generic_rank}"], "ids": scope[f"i{generic_rank}"] * 0}
    try:
        result = eval(expression, scope)
    except mt.Error:
        return None
    return str(result.ndim), kind_of(result.dtype).__name__


def assert_marked_errors(messages, name, source):
    lines = enumerate(source.splitlines(), 1)
    expected = {(number, found[1]) for number, line in lines if (found := re.search(r"  # error: ([\w-]+)$", line))}
    errors = [
        (at, text) for (file, at), texts in messages.items() if file == name for text in texts if "error:" in text
    ]
    assert {(at, text.rpartition("[")[2].rstrip("]")) for at, text in errors} == expected, errors


def test_ranks_kinds_and_errors_are_those_of_run_time(messages):
    differences = {}
    for expression in EXACT:
        static, actual = inferred(messages, expression), computed(expression)
        if (static and static[1:]) != actual:
            differences[expression] = static, actual
    assert not differences, "\n".join(map(str, differences.items()))


def test_results_keep_their_backend_and_new_tensors_fit_any(messages):
    for expression in EXACT:
        new = re.match(r"mt\.(zeros|ones|full|arange|eye|tensor)\(", expression)
        if static := inferred(messages, expression):
            assert static[0] == ("Any" if new else "B"), expression


def test_a_generic_rank_is_kept_only_where_it_holds(messages):
    assert {expression: inferred(messages, expression)[1] for expression in GENERIC} == GENERIC
    for (expression, rank), generic_rank in product(GENERIC.items(), range(5)):
        if rank != "Any" and (actual := computed(expression, generic_rank)):
            wanted = rank.replace("D", str(generic_rank)), inferred(messages, expression)[2]
            assert actual == wanted, (expression, generic_rank)


def test_every_rule_names_a_function_and_has_a_case():
    for name in FUNCTIONS:
        assert hasattr(mt, name) and any(f".{name}(" in expression for expression in EXACT), name


@pytest.mark.parametrize("name", ["encoder.py", "mistakes.py", "modules.py"])
def test_only_marked_lines_are_errors(messages, name):
    assert_marked_errors(messages, name, (HERE / name).read_text())


def test_the_documented_code_checks_and_runs(messages):
    assert_marked_errors(messages, "documented.py", documented())
    exec(documented(), {})


def test_the_encoder_runs(capsys):
    runpy.run_path(str(HERE / "encoder.py"), run_name="__main__")
    assert float(capsys.readouterr().out) > 0


def test_a_module_call_is_typed_without_the_plugin(tmp_path):
    sample = HERE / "modules.py"
    assert_marked_errors(check(tmp_path, [sample], plugin=False), sample.name, sample.read_text())
