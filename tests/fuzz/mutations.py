"""Seeded damage to bytes, text, JSON data and ONNX models."""

import copy

import numpy as np
from onnx import TensorProto, defs, helper, numpy_helper

INTEGERS = [0, 1, 2, 3, 5, 7, 33, -1, -2, -5, 255, 70000, 2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("-inf"), float("nan")]
WORDS = ["", " ", "x", "a,b", "é²", "٣", "\0", "\n", "-1", "1.5", "9" * 5000, "[" * 2000, "0..", "*/", "{}", "\ud800"]
WORDS += ["float32", "O", "V0", "f4,f4", "(2,)f4", "F16", "BOOL", "F4", "null", "nan", "1e999", "1," * 40 + "1"]
_JSON = [*INTEGERS, *FLOATS, *WORDS, 2**64, 10**400, None, True, False, [], {}, [[]], [None], [-1], {"a": {}}]


def damaged_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at, other, length = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1), rng.choice((1, 1, 2, 8, 40))
        match rng.randrange(8):
            case 0:
                del data[at : rng.choice((at + length, None))]
            case 1:
                data[at:at] = data[other : other + length]
            case 2:
                data[at : at + length] = rng.choice((b"\0", b"\xff", b"9")) * length
            case 3:
                data[at : at + 1] = rng.randbytes(1)
            case _:
                data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
    return bytes(data)


def damaged_text(rng, text):
    """One of its words is replaced, or it gains or loses a character."""
    words = "".join(x if x.isalnum() else f"\1{x}\1" for x in text).split("\1")
    at, character = rng.randrange(len(words)), rng.choice(":=,.[]+- 09a")
    words[at] = rng.choice([str(rng.choice(INTEGERS)), rng.choice(WORDS), words[at] + character, words[at][1:]])
    return "".join(words)


def damaged_data(rng, data):
    """Nested lists and dicts, with one item changed, dropped or added."""
    holder = [copy.deepcopy(data)]
    containers, places = [holder], []
    for container in containers:
        places += [(container, key) for key in (container if isinstance(container, dict) else range(len(container)))]
        containers += [x for x in (container.values() if isinstance(container, dict) else container) if _is_nested(x)]
    (container, key), (source, other) = rng.choice(places), rng.choice(places)
    new = copy.deepcopy(rng.choice([rng.choice(_JSON), rng.choice(_JSON), source[other]]))
    match rng.randrange(6):
        case 0 if container is not holder:
            del container[key]
        case 1 if isinstance(container, dict):
            container[rng.choice([*WORDS, str(other)])] = new
        case 1:
            container.append(new)
        case 2 if isinstance(container[key], str):
            container[key] = damaged_text(rng, container[key])
        case _:
            container[key] = new
    return holder[0]


def _is_nested(value):
    return isinstance(value, list | dict)


def damage_model(rng, proto):
    """Change one field, give a node an attribute, or change the values or the shape of a stored tensor."""
    messages = [proto]
    for message in messages:
        for field, value in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                messages += value if field.is_repeated else [value]
    kinds = {}
    for message in messages:
        kinds.setdefault(type(message).__name__, []).append(message)
    choice = rng.randrange(6)
    if choice == 0 and "NodeProto" in kinds:
        _add_attribute(rng, rng.choice(kinds["NodeProto"]))
    elif choice in (1, 2) and "TensorProto" in kinds:
        _change_tensor(rng, rng.choice(kinds["TensorProto"]))
    else:
        names = [name for node in kinds.get("NodeProto", ()) for name in (*node.input, *node.output, node.op_type)]
        _change_field(rng, rng.choice(kinds.get("AttributeProto", messages) if choice == 3 else messages), names)


def _add_attribute(rng, node):
    schemas = defs.get_schema(node.op_type).attributes if defs.has(node.op_type) else {}
    name = rng.choice(sorted(schemas) or ["axis"])
    integers, floats = (rng.choices(x, k=rng.choice((1, 2, 2, 4))) for x in (INTEGERS, FLOATS))
    values = {"INT": integers[0], "INTS": integers, "FLOAT": floats[0], "FLOATS": floats, "STRING": "x"}
    kept = [each for each in node.attribute if each.name != name]
    del node.attribute[:]
    value = values.get(schemas[name].type.name if schemas else "", integers[0])
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def _change_tensor(rng, tensor):
    try:
        array = numpy_helper.to_array(tensor).copy()
    except (ValueError, TypeError, KeyError, OSError):  # it has been damaged already
        return
    if array.dtype.kind not in "biuf":
        return
    with np.errstate(all="ignore"):
        value = np.array(rng.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)).astype(array.dtype)
        if array.size and rng.randrange(2):
            array.flat[rng.randrange(array.size)] = value
        else:
            flat, dtype = array.reshape(-1), rng.choice(("bool", "uint8", "int64", "float32"))
            array = rng.choice([flat, flat[:0], flat[1:], array[None], array.T, value, array.astype(dtype)])
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _change_field(rng, message, names):
    present = [field for field, _ in message.ListFields() if field.name not in ("doc_string", "producer_name")]
    field = rng.choice(present if present and rng.randrange(5) else list(message.DESCRIPTOR.fields))
    old = getattr(message, field.name)
    if field.type == field.TYPE_MESSAGE:
        if not field.is_repeated:
            message.ClearField(field.name) if message.HasField(field.name) else old.SetInParent()
        elif old and rng.randrange(2):
            del old[rng.randrange(len(old))]
        else:
            old.append(rng.choice(old)) if old else old.add()
        return
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        new = rng.choice([*names, "", "other"]).encode()
    elif field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        new = rng.choice(FLOATS)
    else:
        new = rng.choice(rng.choice([INTEGERS, INTEGERS, TensorProto.DataType.values()]))
    try:
        if not field.is_repeated:
            setattr(message, field.name, new)
        else:
            items, at = list(old), rng.randrange(len(old) + 1)
            items[at : at + rng.choice((0, 1, 1))] = [new] * rng.choice((0, 1, 1))
            old[:] = items
    except ValueError:  # the field cannot hold it
        message.ClearField(field.name)
