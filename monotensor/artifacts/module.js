// Checks arguments, copies them through the instance's memory, and calls the C interface. Apart from `load`, it uses
// nothing that an AudioWorklet lacks.

const ALIGNMENT = 64;
const PAGE = 65536;
const TOO_LARGE = 2;

const aligned = (bytes) => Math.ceil(bytes / ALIGNMENT) * ALIGNMENT;
const count = (shape) => shape.reduce((a, b) => a * b, 1);
const kindOf = (value) => value?.[Symbol.toStringTag] ?? (value === null ? "null" : typeof value);
const isTensor = (value) => value?.data !== undefined;
const isOptions = (value) => value?.constructor?.name === "Object" && Object.keys(value).every((key) => key === "out");
const dataOf = (value) => (isTensor(value) ? value.data : value);

/** The values as the typed array that `info` asks for. Only plain numbers and integers of another width convert. */
function typed(data, info) {
  const kind = kindOf(data);
  if (kind === info.array) return data;
  if (info.dtype.endsWith("float16")) {
    throw new TypeError(`${info.name} must be a Uint16Array with the bits of its ${info.dtype} values, not ${kind}`);
  }
  const floats = info.dtype.startsWith("float");
  const list = ["number", "bigint", "boolean"].includes(kind) ? [data] : data;
  if (!Array.isArray(list) && (floats || !/^(Big)?(Int|Uint)\d+(Clamped)?Array$/.test(kind))) {
    throw new TypeError(`${info.name} must be a ${info.array} or an array of numbers, not ${kind}`);
  }
  const array = new globalThis[info.array](list.length);
  for (let i = 0; i < list.length; i++) {
    const value = list[i];
    if (typeof value !== "number" && typeof value !== "bigint" && typeof value !== "boolean") {
      throw new TypeError(`${info.name} must be a flat array of numbers, but holds ${kindOf(value)}`);
    }
    const whole = typeof value !== "number" || Number.isInteger(value);
    if (floats || whole) array[i] = info.array.startsWith("Big") ? BigInt(value) : Number(value);
    if (!floats && array[i] != value) throw new TypeError(`${info.name} is ${info.dtype}, which cannot hold ${value}`);
  }
  return array;
}

/** Appends the leaves of a value, which must have the structure of `tree`. */
function takeApart(tree, value, path, leaves) {
  if (tree === "tensor") {
    leaves.push(value);
  } else if (tree === null) {
    if (value != null) throw new TypeError(`${path} was None when the function was specialised, so it must be null`);
  } else {
    const children = tree.dict ?? tree.tuple ?? tree.list;
    const fits = tree.dict
      ? Object.keys(value ?? {}).length === children.length && children.every(([key]) => Object.hasOwn(value, key))
      : Array.isArray(value) && value.length === children.length;
    if (!fits) {
      const keys = JSON.stringify(children.map(([key]) => key));
      throw new TypeError(
        `${path} must be ${tree.dict ? `an object with the keys ${keys}` : `an array of ${children.length} items`}`,
      );
    }
    for (const [key, child] of children) takeApart(child, value[key], `${path}[${key}]`, leaves);
  }
  return leaves;
}

function putTogether(tree, next) {
  if (tree === "tensor") return next();
  if (tree === null) return null;
  if (tree.dict) return Object.fromEntries(tree.dict.map(([key, child]) => [key, putTogether(child, next)]));
  return (tree.tuple ?? tree.list).map(([, child]) => putTogether(child, next));
}

const unknownSizes = (info, sizes) => info.shape.filter((size) => typeof size === "string" && !sizes.has(size));

/** Checks an array's shape, and adds the sizes that it gives. Without a shape, its length can give one. */
function bindShape(info, value, length, sizes) {
  const wanted = info.shape.map((size) => (sizes.has(size) ? `${size} = ${sizes.get(size)}` : size)).join(", ");
  const known = (size) => (typeof size === "string" ? sizes.get(size) : size);
  if (!isTensor(value) && unknownSizes(info, sizes).length > 1) {
    throw new TypeError(`${info.name} has the shape [${wanted}], which its length does not tell; pass { data, shape }`);
  }
  const rest = length / count(info.shape.map((size) => known(size) ?? 1)) || 0;
  const shape = isTensor(value) ? Array.from(value.shape ?? []) : info.shape.map((size) => known(size) ?? rest);
  info.shape.forEach((size, axis) => known(size) ?? sizes.set(size, shape[axis]));
  const fits = (size, axis) => Number.isSafeInteger(size) && size >= 0 && size === known(info.shape[axis]);
  if (shape.length !== info.shape.length || !shape.every(fits) || count(shape) !== length) {
    const got = isTensor(value) ? `the shape [${shape}] and ${length} values` : `${length} values`;
    throw new RangeError(`${info.name} must have the shape [${wanted}], but has ${got}`);
  }
  return shape;
}

/** The shape of each input. Those that say the most go first, so that the others can build on their sizes. */
function bindShapes(infos, values, arrays, sizes) {
  const doubt = (i) => (isTensor(values[i]) ? 0 : 1 + unknownSizes(infos[i], sizes).length);
  const shapes = [];
  for (const pending = [...infos.keys()]; pending.length;) {
    const i = pending.sort((a, b) => doubt(a) - doubt(b)).shift();
    shapes[i] = bindShape(infos[i], values[i], arrays[i].length, sizes);
  }
  return shapes;
}

/** One instance. Its heap holds the states of its sessions, and after them what one call needs while it runs. */
class Program {
  constructor(instance) {
    this.exports = instance.exports;
    const [symbol, digest] = MODEL.digest;
    if (!this.exports[symbol] || this.text(this.exports[symbol].value) !== digest) {
      throw new Error(`this is not the ${MODEL.name}.wasm that was built with ${MODEL.name}.js; copy both again`);
    }
    this.scratch = aligned(this.exports.__heap_base.value);
    this.freeStates = [];
    this.dropped = new FinalizationRegistry((state) => this.freeStates.push(state));
    this.layouts = []; // of each entry point's last call
  }

  text(address) {
    const bytes = new Uint8Array(this.exports.memory.buffer, address);
    const escaped = Array.from(bytes.subarray(0, bytes.indexOf(0)), (byte) => `%${byte.toString(16).padStart(2, "0")}`);
    return decodeURIComponent(escaped.join(""));
  }

  check(status) {
    if (status) throw new RangeError(this.text(this.exports[`${MODEL.name}_status_message`](status)));
  }

  /** Makes the memory reach an address. Growing detaches every view of it. */
  reach(end) {
    const missing = end - this.exports.memory.buffer.byteLength;
    if (missing <= 0) return;
    if (end >= 2 ** 32) this.check(TOO_LARGE);
    this.exports.memory.grow(Math.ceil(missing / PAGE));
    this.layouts.length = 0;
  }

  view(info, address, shape) {
    return new globalThis[info.array](this.exports.memory.buffer, address, count(shape));
  }

  newState() {
    if (this.freeStates.length || !MODEL.stateBytes) return this.freeStates.pop() ?? 0;
    this.reach(this.scratch + MODEL.stateBytes);
    this.layouts.length = 0;
    this.scratch += MODEL.stateBytes;
    return this.scratch - MODEL.stateBytes;
  }

  /** Where each array of a call lies. It serves until the shapes change. */
  layOut(entry, values, arrays) {
    const bound = new Map();
    const shapes = bindShapes(entry.inputs, values, arrays, bound);
    const sizes = entry.sizes.map((size) => BigInt(bound.get(size)));
    let end = this.scratch;
    const place = (bytes) => (end += aligned(bytes)) - aligned(bytes);
    const answers = entry.outputs.map((info) => place(8 * info.shape.length));
    this.reach(end);
    this.check(this.exports[`${entry.stem}_output_shapes`](...sizes, ...answers));
    entry.outputs.forEach((info, i) => {
      shapes.push(Array.from(new BigInt64Array(this.exports.memory.buffer, answers[i], info.shape.length), Number));
    });
    const infos = [...entry.inputs, ...entry.outputs];
    const addresses = infos.map((info, i) => place(count(shapes[i]) * globalThis[info.array].BYTES_PER_ELEMENT));
    const workspace = place(this.exports[`${entry.stem}_workspace_bytes`](...sizes));
    this.reach(end);
    const run = this.exports[`${entry.stem}_run`];
    return {
      shapes,
      shaped: values.map(isTensor),
      views: infos.map((info, i) => this.view(info, addresses[i], shapes[i])),
      run,
      words: [0, workspace, ...sizes, ...addresses],
    };
  }

  call(number, state, given) {
    const entry = MODEL.entries[number];
    const { parameters, inputs, outputs } = entry;
    const options = given[parameters.length];
    if (given.length > parameters.length + 1 || (options !== undefined && !isOptions(options))) {
      const names = parameters.map(([name]) => name).join(", ");
      throw new TypeError(`${entry.name} takes (${names}), and then only { out }`);
    }
    const values = [];
    parameters.forEach(([name, tree], i) => takeApart(tree, given[i], name, values));
    const arrays = values.map((value, i) => typed(dataOf(value), inputs[i]));
    let layout = this.layouts[number];
    if (!layout || !values.every((value, i) => suits(layout, i, value, arrays[i]))) {
      layout = this.layOut(entry, values, arrays);
      this.layouts[number] = layout;
    }
    const { views, shapes, words } = layout;
    const targets = options?.out === undefined ? null : takeApart(entry.returns, options.out, "out", []).map(dataOf);
    targets?.forEach((target, i) => {
      const { length } = views[inputs.length + i];
      if (kindOf(target) !== outputs[i].array || target.length !== length) {
        throw new TypeError(`out for ${outputs[i].name} must be a ${outputs[i].array} of ${length} values`);
      }
    });

    arrays.forEach((array, i) => views[i].set(array));
    words[0] = state;
    this.check(layout.run(...words));
    if (targets) {
      targets.forEach((target, i) => target.set(views[inputs.length + i]));
      return options.out;
    }
    let next = inputs.length;
    return putTogether(entry.returns, () => ({ data: views[next].slice(), shape: shapes[next++].slice() }));
  }
}

function suits(layout, i, value, array) {
  if (array.length !== layout.views[i].length || isTensor(value) !== layout.shaped[i]) return false;
  const shape = layout.shapes[i];
  return (
    !layout.shaped[i] ||
    (value.shape?.length === shape.length && shape.every((size, axis) => size === value.shape[axis]))
  );
}

function newSession(program) {
  // Every method holds this, so the state is freed only once none of them can be called.
  const held = { state: program.newState() };
  const state = () => {
    if (held.state === null) throw new Error("this session is closed; make another with session() or load()");
    return held.state;
  };
  const view = (info) => program.view(info, state() + info.offset, info.shape);
  const session = {
    session: () => newSession(program),
    reset: () => program.check(program.exports[`${MODEL.name}_reset`](state())),
    getState: () =>
      Object.fromEntries(MODEL.state.map((x) => [x.name, { data: view(x).slice(), shape: [...x.shape] }])),
    setState(values) {
      const changes = Object.entries(values).map(([name, value]) => {
        const info = MODEL.state.find((each) => each.name === name);
        if (!info)
          throw new RangeError(
            `there is no state called ${name}; there is ${MODEL.state.map((x) => x.name).join(", ") || "none"}`,
          );
        const array = typed(dataOf(value), info);
        bindShape(info, value, array.length, new Map());
        return [view(info), array];
      });
      for (const [target, array] of changes) target.set(array);
    },
    close() {
      if (program.dropped.unregister(held)) program.freeStates.push(held.state);
      held.state = null;
    },
  };
  MODEL.entries.forEach((entry, number) => (session[entry.name] = (...given) => program.call(number, state(), given)));
  program.dropped.register(held, held.state, held);
  session.reset();
  return session;
}

export function loadSync(source) {
  const module = source instanceof WebAssembly.Module ? source : new WebAssembly.Module(source);
  return newSession(new Program(new WebAssembly.Instance(module)));
}

export async function load(source = besideModule()) {
  source = await source;
  if (typeof source === "string" || source instanceof URL) {
    const inNode = globalThis.process?.versions?.node && !/^(https?|data|blob):/.test(source);
    const files = "node:fs/promises"; // in a variable, so that bundlers leave it alone
    const path = String(source).startsWith("file:") ? new URL(source) : source;
    source = await (inNode
      ? (await import(/* webpackIgnore: true */ /* @vite-ignore */ files)).readFile(path)
      : fetch(source));
  }
  if (typeof source.arrayBuffer === "function") {
    if (source.ok === false) throw new Error(`${source.url} answered with status ${source.status}`);
    source = await source.arrayBuffer();
  }
  const module = source instanceof WebAssembly.Module ? source : await WebAssembly.compile(source);
  return newSession(new Program(await WebAssembly.instantiate(module)));
}
