"""Reads a model into graphs of operators. What is unsupported is collected, and reported at once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from monotensor.io.onnx import operators
from monotensor.io.onnx.arrays import HALVES, computed_as, read_array, stored_as, type_name
from monotensor.io.onnx.graph import Graph, Meaning, Node
from monotensor.io.onnx.inputs import Input, declared_input
from monotensor.io.onnx.registry import NEWEST_OPSET, find
from monotensor.io.onnx.values import Known, Value
from monotensor.runtime.errors import FormatError

OLDEST_OPSET = 7
MOST_NODES = 1_000_000  # counting those of a function at each call
DEEPEST = 64  # functions and subgraphs, one inside another
_NAMES_SHOWN = 8
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "output_type")
_WIDENING = ("Cast", "DequantizeLinear")  # which give the same result for a narrow constant that has been widened


@dataclass(frozen=True)
class Model:
    graph: Graph
    inputs: dict[str, Input]


def read_model(source: str | PathLike[str] | bytes | onnx.ModelProto) -> Model:
    path = None if isinstance(source, bytes | onnx.ModelProto) else Path(source)
    name, proto = "the model" if path is None else str(path), source
    try:
        if not isinstance(proto, onnx.ModelProto):
            proto = onnx.ModelProto.FromString(proto if isinstance(proto, bytes) else Path(proto).read_bytes())
            _escape_names(proto)
        if not (proto.graph.output and proto.opset_import):
            raise FormatError("it has no graph with outputs, or names no opset")
        functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
        reader = _Reader(path, functions)
        graph = reader.graph(proto.graph, _Context(reader.opsets(proto.opset_import)))
        if graph.captured:
            raise FormatError(f"nothing in it gives {', '.join(map(repr, graph.captured[:_NAMES_SHOWN]))}")
    except DecodeError:
        raise FormatError(f"{name} is not an ONNX file, or is truncated{_hint(path)}") from None
    except FormatError as error:
        raise FormatError(f"{name} is not a valid ONNX model: {error.message}") from None
    reader.raise_if_unsupported(name)
    return Model(graph, {x.name: declared_input(x) for x in proto.graph.input if x.name in graph.inputs})


def _escape_names(message: Any) -> None:
    """A name that is not UTF-8 arrives as bytes. It becomes text, with escapes."""
    for each in message.DESCRIPTOR.fields:
        if each.type == each.TYPE_MESSAGE and (each.is_repeated or message.HasField(each.name)):
            for part in getattr(message, each.name) if each.is_repeated else [getattr(message, each.name)]:
                _escape_names(part)
        elif each.type == each.TYPE_STRING and each.is_repeated:
            for at, text in enumerate(texts := getattr(message, each.name)):
                if isinstance(text, bytes):
                    texts[at] = text.decode(errors="backslashreplace")
        elif each.type == each.TYPE_STRING and isinstance(text := getattr(message, each.name), bytes):
            setattr(message, each.name, text.decode(errors="backslashreplace"))


def _hint(path: Path | None) -> str:
    pointer = path is not None and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git")
    return ". It is a Git LFS pointer; fetch the model with git lfs pull" * pointer


@dataclass(frozen=True)
class _Context:
    opsets: Mapping[str, int]
    bound: Mapping[str, AttributeProto] = field(default_factory=dict)  # the attributes of the function that is read
    depth: int = 0


class _Reader:
    def __init__(self, path: Path | None, functions: Mapping[tuple[str, str, str], FunctionProto]) -> None:
        self.path, self.functions = path, functions
        self.unsupported: dict[str, dict[str, None]] = defaultdict(dict)  # each thing, and where it is used
        self.narrow: dict[str, str] = {}  # the constants of types that nothing computes in
        self.halves, self.bit_casts = False, list[str]()
        self.count = 0
        self.calls: dict[object, tuple[Graph, int]] = {}

    def raise_if_unsupported(self, name: str) -> None:
        for node in self.bit_casts if self.halves else ():
            self.unsupported["BitCast in a model with 16-bit floats"][node] = None
        lines = [f"{name} uses what is not supported:"]
        for what, (*places,) in sorted(self.unsupported.items()):
            more = f" and {len(places) - _NAMES_SHOWN} more" * (len(places) > _NAMES_SHOWN)
            lines.append(f"{what}, in {', '.join(places[:_NAMES_SHOWN])}{more}")
        if self.unsupported:
            raise FormatError("\n  ".join(lines))

    def opsets(self, imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
        return {_domain(each.domain): max(each.version, 0) for each in imports}

    def check_type(self, code: int, where: str) -> None:
        self.halves |= code in HALVES
        if code and computed_as(code) is None:
            self.unsupported[f"the element type {type_name(code)}"][where] = None

    def check_declared(self, kind: onnx.TypeProto, where: str) -> None:
        match kind.WhichOneof("value"):
            case "tensor_type" | None:
                self.check_type(kind.tensor_type.elem_type, where)
            case "sequence_type" | "optional_type" as wrapper:
                self.check_declared(getattr(kind, wrapper).elem_type, where)
            case other:
                self.unsupported[f"a value of {other.replace('_', ' ')}"][where] = None

    def constant(self, tensor: onnx.TensorProto | onnx.SparseTensorProto, name: str) -> Known:
        code = (tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor).data_type
        self.halves |= code in HALVES
        if computed_as(code) is None:
            self.narrow[name] = type_name(code)
        if stored_as(code) is None:
            self.unsupported[f"the element type {type_name(code)}"][f"the constant {name!r}"] = None
            return Known.of(0)
        return Known.of(read_array(tensor, self.path))

    def graph(self, proto: GraphProto, context: _Context) -> Graph:
        stored = {x.name: x for x in proto.initializer} | {x.values.name: x for x in proto.sparse_initializer}
        # An input with an initialiser is a weight, as older files declare all of them.
        inputs = [x for x in proto.input if context.depth or x.name not in stored]
        for side, declared in (("input", inputs), ("output", proto.output)):
            for x in declared:
                self.check_declared(x.type, f"the {side} {x.name!r}")
        outputs = tuple(x.name for x in proto.output)
        protos = _needed(proto.node, outputs)
        if not context.depth:
            given = Counter([*[x.name for x in inputs], *[name for node in protos for name in node.output if name]])
            if twice := [x.name for x in inputs if given[x.name] > 1]:
                raise FormatError(f"the input {twice[0]!r} has the name of another input, or of a node's output")
        used = {*outputs, *[name for node in protos for name in _reads(node)]}
        constants = {name: self.constant(tensor, name) for name, tensor in stored.items() if name in used}
        return Graph(tuple(x.name for x in inputs), outputs, dict(constants), self.nodes(protos, context))

    def function(self, proto: FunctionProto, given: Iterable[AttributeProto], context: _Context) -> Graph:
        bound = {each.name: each for each in (*proto.attribute_proto, *given)}
        key = id(proto), *[each.SerializeToString() for each in bound.values()]
        if key in self.calls:
            self.count += self.calls[key][1]
        else:
            inner = _Context({**context.opsets, **self.opsets(proto.opset_import)}, bound, context.depth + 1)
            before, outputs = self.count, tuple(proto.output)
            graph = Graph(tuple(proto.input), outputs, {}, self.nodes(_needed(proto.node, outputs), inner))
            if graph.captured:
                raise FormatError(f"nothing in the function {proto.name!r} gives {graph.captured[0]!r}")
            self.calls[key] = graph, self.count - before
        return self.calls[key][0]

    def nodes(self, protos: Sequence[NodeProto], context: _Context) -> tuple[Node, ...]:
        if context.depth > DEEPEST:
            raise FormatError(f"its functions or subgraphs are nested more than {DEEPEST} deep, or call themselves")
        self.count += len(protos)
        nodes = tuple(self.node(proto, context) for proto in protos)
        if self.count > MOST_NODES:
            raise FormatError(f"it has more than {MOST_NODES:,} nodes, counting a function's at each call")
        return nodes

    def node(self, proto: NodeProto, context: _Context) -> Node:
        where = repr(proto.name) if proto.name else f"the node that gives {next(filter(None, proto.output))!r}"
        label = f"{proto.op_type} {where}" if proto.name else where.replace("node", proto.op_type, 1)
        given = _bound_attributes(proto, context)
        inputs, outputs = _trimmed(proto.input), _trimmed(proto.output)
        if function := self.functions.get((proto.domain, proto.op_type, proto.overload)):
            return Node(label, _Call(self.function(function, given, context)), inputs, outputs, {})

        domain = _domain(proto.domain)
        title, opset = f"{domain}.{proto.op_type}".lstrip("."), context.opsets.get(domain, 1 if domain else 0)
        inner = replace(context, depth=context.depth + 1)
        attributes = {each.name: self.attribute(each, outputs[0], inner) for each in given}
        schema = _schema(proto, given, opset, label) if not domain else None
        found = find(domain, proto.op_type, opset)
        try:
            lacking = [] if found is None else [f"{title} with {x}" for x in found.lacks(inputs, attributes, outputs)]
        except (AttributeError, LookupError, TypeError) as error:  # only the default domain has schemas to check
            raise FormatError(f"{label} has inputs or attributes that do not fit it: {error}") from None
        if schema is not None:
            lacking += [f"{title} with the attribute {name}" for name in attributes if name not in schema.attributes]
        lacking += [f"{title} of {self.narrow[x]}" for x in inputs if x in self.narrow and title not in _WIDENING]
        if not domain and opset > NEWEST_OPSET:
            lacking = [f"opset {opset} (the newest is {NEWEST_OPSET})"]
        elif not domain and opset < OLDEST_OPSET and schema and _changed_since(schema):
            lacking = [f"{title} of opset {opset} (convert the model to opset {OLDEST_OPSET} or later)"]
        elif found is None and (schema is None or title not in operators.DEFINED):
            lacking = [f"the operator {title}"]
        for what in lacking:
            self.unsupported[what][where] = None
        for name in _TYPE_ATTRIBUTES:
            if isinstance(code := attributes.get(name), int):
                self.check_type(code, where)
        self.bit_casts += [where] * (title == "BitCast")
        meaning: Meaning = found or _Definition(_with_attributes(proto, given), opset)
        return Node(label, meaning, inputs, outputs, attributes if found else {})

    def attribute(self, proto: AttributeProto, output: str, context: _Context) -> Any:
        if proto.type not in AttributeProto.AttributeType.values() or not proto.type:
            raise FormatError(f"the attribute {proto.name!r} of the node that gives {output!r} has no type")
        value = helper.get_attribute_value(proto)
        match proto.type:
            case AttributeProto.GRAPH:
                return self.graph(value, context)
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self.constant(value, output)
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [each.decode(errors="replace") for each in value]
        return value


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _trimmed(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(names[: max((at + 1 for at, name in enumerate(names) if name), default=0)])


def _bound_attributes(proto: NodeProto, context: _Context) -> list[AttributeProto]:
    """The node's attributes. In a function, one may stand for an attribute of the call, if that has it."""
    attributes = []
    for each in proto.attribute:
        if not each.ref_attr_name:
            attributes.append(each)
        elif each.ref_attr_name in context.bound:
            attributes.append(copy := AttributeProto())
            copy.CopyFrom(context.bound[each.ref_attr_name])
            copy.name = each.name
    return attributes


def _with_attributes(proto: NodeProto, attributes: Iterable[AttributeProto]) -> NodeProto:
    return NodeProto(op_type=proto.op_type, input=proto.input, output=proto.output, attribute=attributes)


def _changed_since(schema: onnx.defs.OpSchema) -> bool:
    """Whether the oldest supported opset gives the operator another meaning."""
    return onnx.defs.get_schema(schema.name, OLDEST_OPSET).since_version != schema.since_version


def _schema(proto: NodeProto, attributes: Sequence[AttributeProto], opset: int, label: str) -> Any:
    """The standard's description of the operator, if it has one, which the node must fit."""
    if not onnx.defs.has(proto.op_type):
        return None
    if not onnx.defs.has(proto.op_type, min(opset, NEWEST_OPSET)):
        if find("", proto.op_type, opset) is not None:  # ONNX Runtime's optimiser writes some into older opsets
            return None
        raise FormatError(f"{label} does not exist in opset {opset}")
    schema: Any = onnx.defs.get_schema(proto.op_type, min(opset, NEWEST_OPSET))
    given = {x.name: x.type for x in attributes}
    if len(proto.input) < schema.min_input:
        raise FormatError(f"{label} has {len(proto.input)} inputs, but needs {schema.min_input}")
    for name, attribute in schema.attributes.items():
        if given.get(name, 0 if attribute.required else attribute.type.value) != attribute.type.value:
            raise FormatError(f"{label} needs the attribute {name}, of type {attribute.type.name.lower()}")
    return schema


def _reads(node: NodeProto) -> list[str]:
    """The names that a node uses, in its subgraphs too."""
    names = list(filter(None, node.input))
    for graph in (each.g for each in node.attribute if each.type == AttributeProto.GRAPH):
        own = {*[x.name for x in (*graph.input, *graph.initializer)], *[x for n in graph.node for x in n.output]}
        used = [*[name for inner in graph.node for name in _reads(inner)], *[x.name for x in graph.output]]
        names += [name for name in used if name not in own]
    return names


def _needed(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """The nodes that the outputs depend on, each after those that it reads. Optimisers leave them in any order."""
    producers: dict[str, int] = {}
    for number, name in ((number, name) for number, node in enumerate(nodes) for name in node.output if name):
        if producers.setdefault(name, number) != number:
            raise FormatError(f"two nodes give {name!r}")
    done: dict[int, None] = {}
    entered: set[int] = set()
    pending = [(producers[name], False) for name in reversed(outputs) if name in producers]
    while pending:
        number, ready = pending.pop()
        if ready:
            done[number] = None
        elif number not in done:
            if number in entered:
                raise FormatError(f"{nodes[number].output[0]!r} depends on itself")
            entered.add(number)
            pending += [(number, True), *[(producers[x], False) for x in _reads(nodes[number])[::-1] if x in producers]]
    return [nodes[number] for number in done]


@dataclass(frozen=True, eq=False)
class _Call:
    """A call of one of the model's own functions."""

    body: Graph

    def __call__(self, inputs: Sequence[Value], attributes: Mapping[str, Any], outputs: int) -> list[Value]:
        return self.body.run({}, [*inputs, *[None] * (len(self.body.inputs) - len(inputs))])


@dataclass(frozen=True, eq=False)
class _Definition:
    """An operator that runs as the function by which the standard defines it. That may depend on the input types."""

    node: NodeProto
    opset: int
    bodies: dict[tuple[bytes, ...], _Call] = field(default_factory=dict)

    def __call__(self, inputs: Sequence[Value], attributes: Mapping[str, Any], outputs: int) -> list[Value]:
        given = [*inputs, *[None] * (len(self.node.input) - len(inputs))]
        types = tuple(_type_of(x).SerializeToString() for x in given)
        if types not in self.bodies:
            schema: Any = onnx.defs.get_schema(self.node.op_type, self.opset)
            reader = _Reader(None, {})
            if schema.has_function:
                function = schema.function_body
            else:
                try:
                    written = schema.get_context_dependent_function(self.node.SerializeToString(), list(types))
                except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
                    raise FormatError(f"the standard does not define it for these inputs: {error}") from None
                function = FunctionProto.FromString(written)
            if not function.node:
                raise FormatError("the standard does not define it for these inputs")
            defaults = [each.default_value for each in schema.attributes.values() if each.default_value.type]
            body = reader.function(function, [*defaults, *self.node.attribute], _Context({"": self.opset}))
            reader.raise_if_unsupported("its definition")
            self.bodies[types] = _Call(body)
        return self.bodies[types](inputs, attributes, outputs)


def _type_of(value: Value) -> onnx.TypeProto:
    if value is None or isinstance(value, list):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
