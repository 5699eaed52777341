// The JavaScript module of `memory` in tests/artifacts/programs.py, with good and bad arguments.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [folder, foreign, key] = process.argv.slice(2);
const { load, loadSync } = await import(pathToFileURL(`${folder}/memory.js`));
const bytes = readFileSync(`${folder}/memory.wasm`),
  model = loadSync(bytes);
const fails = (call, name, message) => assert.throws(call, { name, message });
const tensor = (data, ...shape) => ({ data, shape });

assert.deepEqual(model.add([1, 1, 1, 1, 1, 1]), [tensor(Float32Array.of(3, 4, 5), 3), tensor(BigInt64Array.of(1n))]);
const first = model.add(tensor(new Float32Array(3), 1, 3))[0],
  out = [new Float32Array(3), tensor(new BigInt64Array(1))];
assert.equal(model.add([1, 2, 3], { out }), out);
assert.deepEqual([...first.data, ...out[0], ...out[1].data], [3, 4, 5, 4, 6, 8, 3n]);
assert.deepEqual(model.add([])[0].data, out[0]);
for (const indices of [[-1], [-1n], Int8Array.of(-1), BigInt64Array.of(-1n), -1]) {
  assert.deepEqual(model.look_up({ [key]: indices }), { [key]: tensor(Float32Array.of(9, 10, 11), 1, 3) });
}

const before = model.getState();
fails(() => model.add(new Float64Array(3)), "TypeError", /x must be a Float32Array .* not Float64Array/);
fails(() => model.add([[1, 2, 3]]), "TypeError", /flat array/);
fails(() => model.add("123"), "TypeError", /not string/);
fails(() => model.add(), "TypeError", /not undefined/);
fails(() => model.add([1, 2, 3], new Float32Array(3)), "TypeError", /takes \(x\), and then only \{ out \}/);
fails(() => model.add([1, 2, 3, 4]), "RangeError", /shape \[rows, 3\], but has 4 values/);
fails(() => model.add(tensor([1, 2, 3], 3, 1)), "RangeError", /has the shape \[3,1\]/);
fails(() => model.add(tensor([1, 2, 3], 2, 3)), "RangeError", /and 3 values/);
fails(() => model.add(new Float32Array(30)), "RangeError", /rows <= 9/);
fails(() => model.add([1, 2, 3], { out: [new Float32Array(4), out[1]] }), "TypeError", /Float32Array of 3 values/);
fails(() => model.look_up({ [key]: [4] }), "RangeError", /out of range/);
fails(() => model.look_up({ [key]: [0.5] }), "TypeError", /cannot hold 0.5/);
fails(() => model.look_up({ [key]: [2 ** 63] }), "TypeError", /cannot hold/);
fails(() => model.look_up({ other: [0] }), "TypeError", /object with the keys/);
fails(() => model.setState({ calls: 7, total: [1] }), "RangeError", /total must have the shape \[3\]/);
fails(() => model.setState({ absent: 7 }), "RangeError", /no state called absent/);
assert.deepEqual(model.getState(), before);

const other = model.session();
assert.deepEqual([...other.getState().total.data], [1, 2, 3]);
other.setState(before);
assert.deepEqual(other.add([1, 1, 1]), model.add([1, 1, 1]));
other.close();
other.close();
fails(() => other.add([1, 1, 1]), "Error", /closed/);
const [a, b] = [model.session(), model.session()];
assert.deepEqual(
  [a, a, b].map((each) => each.add([])[1].data[0]),
  [1n, 2n, 1n],
);

fails(() => loadSync(readFileSync(foreign)), "Error", /not the memory.wasm that was built with memory.js/);
fails(() => loadSync(bytes.subarray(0, 500)), "CompileError", /./);
for (const source of [
  bytes,
  new WebAssembly.Module(bytes),
  Promise.resolve(new Response(bytes)),
  `${folder}/memory.wasm`,
]) {
  assert.equal((await load(source)).add([])[1].data[0], 1n);
}
await assert.rejects(load(new Response("", { status: 404 })), /status 404/);
