"""Renders a procedure as a WGSL compute shader. Each task is a workgroup."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from monotensor.codegen.loops import ir
from monotensor.codegen.wgsl import pairs
from monotensor.codegen.wgsl.target import GpuTarget
from monotensor.codegen.wgsl.values import Speller
from monotensor.runtime.gpu.format import FLOAT64, INT64, LOOP_CUT, STATUS, Shader
from monotensor.tensors.dtypes import bool_, float64

_SAFE_STEPS = 30000  # of all a shader's loops, that Mesa runs to their end with room for the loops of `pairs`


def _statements(body: tuple[ir.Statement, ...]) -> Iterator[ir.Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, ir.Loop | ir.If):
            yield from _statements(statement.body)


def _most_steps(body: tuple[ir.Statement, ...]) -> int:
    loops = [(x.most or 0) * (1 + _most_steps(x.body)) for x in body if isinstance(x, ir.Loop)]
    return sum(loops) + sum(_most_steps(x.body) for x in body if isinstance(x, ir.If))


def _lane(x: ir.Register, lane: int) -> str:
    return str(x) if x.lanes == 1 else f"{x}.{'xyzw'[lane]}"


def _is_whole(access: ir.Load | ir.Store) -> bool:
    """Whether it moves one aligned vector of four."""
    return access.aligned and (isinstance(access, ir.Load) or access.mask is None)


class _Renderer:
    def __init__(self, procedure: ir.Procedure, target: GpuTarget) -> None:
        self.spell, self.lines = Speller(target), list[str]()
        self.watches_loops = target.may_cut_loops and _most_steps(procedure.body) > _SAFE_STEPS
        self.accesses: dict[ir.Buffer, list[ir.Load | ir.Store]] = defaultdict(list)
        self.operations: set[str] = set()
        self.fails = self.watches_loops
        self.calls = [x for x in _statements(procedure.body) if isinstance(x, ir.Call)]
        zeros = set()
        for x in _statements(procedure.body):
            match x:
                case ir.Load() | ir.Store():
                    self.accesses[x.buffer].append(x)
                case ir.Compute():
                    self.operations.add(x.operation)
                case ir.Constant(result, (0,)):
                    zeros.add(result)
                case ir.Fail():
                    self.fails = True
                case ir.Call(buffers=buffers):
                    self.accesses |= {buffer: [] for buffer in buffers}
                    self.fails |= "&status" in x.code
        own = [x for x in procedure.locals if not x.shared and not x.contents and x in self.accesses]
        # Scratch that is only ever taken whole is a plain variable.
        self.cells = {
            x for x in own if all(each.offset in zeros and _moved(each).lanes == x.length for each in self.accesses[x])
        }
        # A store to one lane of a vector may write all four, so a buffer has vectors only if every store is whole.
        self.of_vectors = {
            x
            for x, each in self.accesses.items()
            if x not in self.cells
            and any(map(_is_whole, each))
            and all(_is_whole(access) for access in each if isinstance(access, ir.Store))
        }

    def array(self, buffer: ir.Buffer) -> str:
        lanes = 4 if buffer in self.of_vectors else 1
        length = "" if buffer.length is None else f", {-(-buffer.length // lanes)}"
        return f"array<{self.spell.stored_type(buffer.dtype, lanes)}{length}>"

    def offset(self, access: ir.Load | ir.Store, lane: int = 0) -> str:
        # A constant may be negative in a margin, which WGSL refuses if it can tell.
        hidden = min(self.spell.constants.get(access.offset, (0,))) < 0
        return f"({_lane(access.offset, lane)} + i32(zero))" if hidden else _lane(access.offset, lane)

    def element(self, access: ir.Load | ir.Store, lane: int) -> str:
        buffer, at = access.buffer, self.offset(access, lane)
        if access.offset.lanes == 1 and _moved(access).lanes > 1:
            at = f"({at}{' * 4' * access.aligned} + {lane})"
        return f"{buffer}[{at} >> 2u][{at} & 3]" if buffer in self.of_vectors else f"{buffer}[{at}]"

    def loaded(self, load: ir.Load) -> str:
        """Masked lanes are read too: WebGPU keeps every access inside its buffer."""
        buffer, result = load.buffer, load.result
        if buffer in self.cells:
            return str(buffer)
        stored = self.spell.stored_type(result.dtype, result.lanes)
        if buffer in self.of_vectors and _is_whole(load):
            text = f"{buffer}[{self.offset(load)}]"
        else:
            lanes = ", ".join(self.element(load, lane) for lane in range(result.lanes))
            text = lanes if result.lanes == 1 else f"{stored}({lanes})"
        text = text if load.mask is None else f"select({stored}(), {text}, {load.mask})"
        return f"{text} != {stored}()" if result.dtype == bool_ else text

    def stores(self, store: ir.Store) -> Iterator[str]:
        buffer, value = store.buffer, store.value
        if buffer in self.cells:
            yield f"{buffer} = {value};"
        elif buffer in self.of_vectors:
            yield f"{buffer}[{self.offset(store)}] = {self.spell.stored_type(value.dtype, 4)}({value});"
        else:
            for lane in range(value.lanes):
                part = f"u32({_lane(value, lane)})" if value.dtype == bool_ else _lane(value, lane)
                line = f"{self.element(store, lane)} = {part};"
                yield line if store.mask is None else f"if {_lane(store.mask, lane)} {{ {line} }}"

    def block(self, body: tuple[ir.Statement, ...], indent: str) -> Iterator[str]:
        for statement in body:
            match statement:
                case ir.Constant(result):
                    yield f"{indent}let {result} = {self.spell.constant(statement)};"
                case ir.Compute(result):
                    yield f"{indent}let {result} = {self.spell.computed(statement)};"
                case ir.Shuffle(result, (a, b), picks):
                    parts = ", ".join(_lane(a, at) if at < a.lanes else _lane(b, at - a.lanes) for at in picks)
                    yield f"{indent}let {result} = {self.spell.type(result.dtype, result.lanes)}({parts});"
                case ir.Load(result):
                    yield f"{indent}let {result} = {self.loaded(statement)};"
                case ir.Store():
                    yield from (indent + line for line in self.stores(statement))
                case ir.Fail(status):
                    yield f"{indent}atomicMax(&status, {status}u);"
                case ir.Call(name, _, _, numbers):
                    yield f"{indent}{name}({', '.join(map(str, numbers))});"
                case ir.Barrier():
                    yield f"{indent}workgroupBarrier();"
                case ir.If(condition, inner):
                    yield from (f"{indent}if {condition} {{", *self.block(inner, indent + "  "), f"{indent}}}")
                case ir.Loop(counter, start, stop, inner):
                    yield f"{indent}var {counter} = {start};"
                    yield f"{indent}for (; {counter} < {stop}; {counter}++) {{"
                    yield from (*self.block(inner, indent + "  "), f"{indent}}}")
                    if self.watches_loops:
                        yield f"{indent}if {counter} < {stop} {{ atomicMax(&status, {LOOP_CUT}u); }}"
                case _:
                    raise AssertionError(f"a GPU schedule wrote {statement}")


def _moved(access: ir.Load | ir.Store) -> ir.Register:
    return access.result if isinstance(access, ir.Load) else access.value


def render(
    procedure: ir.Procedure,
    target: GpuTarget,
    threads: int,
    roles: Mapping[ir.Buffer, int | str],
    writable: Collection[ir.Buffer],
    if_failed: bool | None,
) -> Shader:
    """`roles` says what to bind to each buffer. With `if_failed`, it runs only if an earlier one has, or has not."""
    r = _Renderer(procedure, target)
    body, spell = list(r.block(procedure.body, "  ")), r.spell
    fields = "".join(f", {register}: i32" for _, register in procedure.sizes)
    head = [f"struct Sizes {{ tasks: u32{fields} }}", "@group(0) @binding(0) var<uniform> sizes: Sizes;"]
    bindings: list[tuple[int | str, bool]] = []

    def bind(role: int | str, writes: bool, name: object, kind: str) -> None:
        bindings.append((role, writes))
        access = "read_write" if writes else "read"
        head.append(f"@group(0) @binding({len(bindings)}) var<storage, {access}> {name}: {kind};")

    writable = [*writable, *[call.buffers[0] for call in r.calls]]
    for buffer in (x for x in procedure.buffers if x in r.accesses):
        writes = buffer in writable or any(isinstance(access, ir.Store) for access in r.accesses[buffer])
        bind(roles[buffer], writes, buffer, r.array(buffer))
    if r.fails or if_failed is not None:  # a barrier may follow a test of it only if it is read-only, and so uniform
        bind(STATUS, r.fails, "status", "atomic<u32>" if r.fails else "u32")

    shared_bytes = sum((x.length or 0) * max(x.dtype.itemsize, 4) for x in procedure.locals if x.shared)
    assert shared_bytes <= target.shared_bytes, "a schedule takes too much workgroup memory, which wgpu does not check"
    start = [f"let {register} = sizes.{register};" for _, register in procedure.sizes]
    for x in (x for x in procedure.locals if x in r.accesses):
        if x.shared:
            head.append(f"var<workgroup> {x}: {r.array(x)};")
        elif x.contents:
            contents = ", ".join(spell.literal(value, x.dtype) for value in x.contents)
            head.append(f"var<private> {x} = {r.array(x)}({contents});")
        else:
            start.append(f"var {x}: {spell.type(x.dtype, x.length or 1) if x in r.cells else r.array(x)};")

    builtins = {"workgroup_id": "vec3<u32>", "num_workgroups": "vec3<u32>"}
    if "exchange" in r.operations:  # nothing promises that subgroups follow the order of the invocations
        builtins |= dict.fromkeys(("subgroup_id", "subgroup_size", "subgroup_invocation_id"), "u32")
        start.append(f"let thread = (subgroup_id * subgroup_size + subgroup_invocation_id) % {threads}u;")
    else:
        builtins["local_invocation_index"] = "u32"
        start.append("let thread = local_invocation_index;")
    status = "atomicLoad(&status)" if r.fails else "status"
    start += [
        "let zero = num_workgroups.z - 1u;",  # no uniform would do: Mesa compiles again with those as constants
        "let task = workgroup_id.y * num_workgroups.x + workgroup_id.x;",  # one axis has at most 65535
        "if task >= sizes.tasks { return; }",
        *[f"if {status} {'==' if if_failed else '!='} 0u {{ return; }}"] * (if_failed is not None),
        f"let {procedure.first} = i32(task);",
    ]
    parameters = ", ".join(f"@builtin({name}) {name}: {kind}" for name, kind in builtins.items())
    main = [f"@compute @workgroup_size({threads})", f"fn main({parameters}) {{", *[f"  {x}" for x in start], *body, "}"]
    wide = [dtype for dtype in spell.dtypes if dtype.itemsize == 8]
    helpers = [pairs.FUNCTIONS] * any("pair_" in line for line in body) + [call.code for call in r.calls]
    return {
        "code": "\n".join([*head, *helpers, *main, ""]),
        "bindings": bindings,
        "fails": r.fails,
        "features": [INT64] * (bool(wide) and target.has_int64) + [FLOAT64] * (float64 in wide),
    }
