"""Each peer at its best settings, by default in float32, with static shapes, as a function from NumPy arrays to one."""

import hashlib
import logging
import shutil
import subprocess
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from benchmarks.timing import Contender
from benchmarks.workloads import Inputs
from monotensor import nn
from monotensor.runtime.files import write_atomically
from monotensor.tensors.module import members

# OpenVINO does best when attention is one operation, from opset 23. ONNX Runtime's kernel for that operation is no
# faster than the parts, and refuses a mask that broadcasts over the queries.
PLAIN_OPSET, ATTENTION_OPSET = 20, 23


def exported(model: nn.Module, inputs: Inputs, opset: int = PLAIN_OPSET) -> Path:
    """The ONNX file of the model's PyTorch twin, cached under a hash of all that it depends on."""
    key = hashlib.sha256()
    for source in ("models.py", "torch_models.py"):
        key.update(Path(__file__).with_name(source).read_bytes())
    layers = [(path, type(member).__name__, getattr(member, "heads", None)) for path, member in members(model)]
    signature = [(array.shape, array.dtype) for array in inputs]
    key.update(repr((layers, signature, opset, version("torch"), version("onnxscript"))).encode())
    for state in model.states().values():
        key.update(np.ascontiguousarray(state.value))
    path = user_cache_path("monotensor-benchmarks", ensure_exists=True) / f"{key.hexdigest()[:32]}.onnx"
    if not path.exists():
        write_atomically(path, _export(model, inputs, opset))
    return path


def _export(model: nn.Module, inputs: Inputs, opset: int) -> bytes:
    import torch

    from benchmarks.torch_models import twin

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(twin(model), tuple(map(torch.tensor, inputs)), opset_version=opset, verbose=False)
    return program.model_proto.SerializeToString()


def onnx_runtime_session(path: Path, threads: int, sizes: Mapping[str, int] | None = None) -> Any:
    """`sizes` fix the dynamic ones, by name."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    for name, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnx_runtime(model: nn.Module, inputs: Inputs, threads: int, path: Path | None = None) -> Contender:
    session = onnx_runtime_session(path or exported(model, inputs), threads)
    outputs = [output.name for output in session.get_outputs()]
    feed = {argument.name: array for argument, array in zip(session.get_inputs(), inputs, strict=True)}
    return Contender(lambda: session.run(outputs, feed)[0], ())


def openvino_request(
    path: Path, threads: int, shapes: Mapping[str, tuple[int, ...]] | None = None, precision: str = "f32"
) -> Any:
    """`shapes` fix those of the inputs, by name."""
    from openvino import Core

    settings = {
        "INFERENCE_PRECISION_HINT": precision,  # left alone, it picks bfloat16
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
    model = (core := Core()).read_model(path)
    if shapes:
        model.reshape({name: list(shape) for name, shape in shapes.items()})
    return core.compile_model(model, "CPU", settings).create_infer_request()


def openvino(
    model: nn.Module, inputs: Inputs, threads: int, path: Path | None = None, precision: str = "f32"
) -> Contender:
    request = openvino_request(path or exported(model, inputs, ATTENTION_OPSET), threads, precision=precision)
    return Contender(lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0], ())


def pytorch(model: nn.Module, inputs: Inputs, threads: int, precision: str = "float32") -> Contender:
    import torch

    from benchmarks.torch_models import twin

    torch.set_num_threads(threads)
    module = twin(model).to(dtype := getattr(torch, precision))
    if precision == "float32":
        return Contender(lambda: module(*map(torch.from_numpy, inputs)).numpy(), (), torch.inference_mode)
    given = [x.to(dtype) if x.is_floating_point() else x for x in map(torch.from_numpy, inputs)]
    return Contender(lambda: module(*given).float().numpy(), (), torch.inference_mode)


def _converted_for_ncnn(model: nn.Module, inputs: Inputs) -> tuple[Path, Path]:
    """The graph and the weights that pnnx makes of the ONNX file, cached beside it."""
    source = exported(model, inputs)
    graph, weights = (source.with_suffix(f".{version('pnnx')}.{kind}") for kind in ("param", "bin"))
    if not graph.exists():
        with TemporaryDirectory() as folder:
            shutil.copy(source, Path(folder, "model.onnx"))
            converter = Path(find_spec("pnnx").origin).with_name("pnnx")
            subprocess.run([converter, "model.onnx", "fp16=0"], cwd=folder, check=True, capture_output=True)
            for path in (weights, graph):
                write_atomically(path, Path(folder, f"model.ncnn{path.suffix}").read_bytes())
    return graph, weights


def ncnn(model: nn.Module, inputs: Inputs, threads: int) -> Contender | None:
    """Only for one image at a time, which is what it is built for."""
    if inputs[0].ndim != 4 or len(inputs[0]) != 1:
        return None
    from ncnn import Mat, Net

    net, (graph, weights), image = Net(), _converted_for_ncnn(model, inputs), inputs[0][0]
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    for option in ("use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_storage"):
        setattr(net.opt, option, False)
    if net.load_param(str(graph)) or net.load_model(str(weights)):
        raise RuntimeError(f"ncnn cannot load {graph}")

    def run() -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input("in0", Mat(image).clone())  # the copy aligns the channels, as its kernels expect
            return np.array(extractor.extract("out0")[1])[None]

    return Contender(run, ())


def jax_jit(model: nn.Module, inputs: Inputs, threads: int) -> Contender | None:
    """The exported graph under `jax.jit`, if it has only the simplest operations. Threads come from `PJRT_NPROC`."""
    import jax
    import onnx

    operations = {
        "Add": jax.numpy.add,
        "Mul": jax.numpy.multiply,
        "Relu": jax.nn.relu,
        "Sigmoid": jax.nn.sigmoid,
        "Tanh": jax.numpy.tanh,
        "Softmax": jax.nn.softmax,  # along the last axis
        "Gemm": lambda x, weight, bias: x @ weight.T + bias,  # as a Linear is exported
    }
    graph = onnx.load(exported(model, inputs)).graph
    if any(node.op_type not in operations for node in graph.node):
        return None
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}

    def forward(*arrays: jax.Array) -> jax.Array:
        values = weights | {argument.name: array for argument, array in zip(graph.input, arrays, strict=True)}
        for node in graph.node:
            values[node.output[0]] = operations[node.op_type](*[values[name] for name in node.input])
        return values[graph.output[0].name]

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    compiled = jax.jit(forward)
    return Contender(lambda: np.asarray(compiled(*inputs)), ())


@dataclass(frozen=True)
class Peer:
    """`prepare(model, inputs, threads)` gives None for a model that the peer is not timed on."""

    title: str
    prepare: Callable[[nn.Module, Inputs, int], Contender | None]


# By the name of the package.
PEERS = {
    "onnxruntime": Peer("ONNX Runtime", onnx_runtime),
    "openvino": Peer("OpenVINO", openvino),
    "torch": Peer("PyTorch", pytorch),
    "ncnn": Peer("ncnn", ncnn),
    "jax": Peer("JAX", jax_jit),
}
