// Answers the calls of emulation.py from a WebAssembly module.

import { readFileSync, readSync, writeSync } from "node:fs";

const [file, table, words] = process.argv.slice(2);
const functions = Object.entries(JSON.parse(table));
const wasm = new WebAssembly.Instance(new WebAssembly.Module(readFileSync(file))).exports;
const base = Math.ceil(wasm.__heap_base.value / 64) * 64;
const request = new BigInt64Array(Number(words));

function transfer(how, descriptor, array) {
  for (let done = 0, step; done < array.byteLength; done += step) {
    step = how(descriptor, array, done, array.byteLength - done);
    if (!step) process.exit(0);
  }
}

for (;;) {
  transfer(readSync, 0, request);
  const [name, kinds] = functions[request[0]], length = Number(request[1]);
  wasm.memory.grow(Math.max(Math.ceil((base + length - wasm.memory.buffer.byteLength) / 65536), 0));
  const image = new Uint8Array(wasm.memory.buffer, base, length);
  transfer(readSync, 0, image);
  const given = [...kinds].map((kind, i) => (kind === "n" ? request[2 + i] : base + Number(request[2 + i])));
  transfer(writeSync, 1, BigInt64Array.of(BigInt(wasm[name](...given))));
  transfer(writeSync, 1, image);
}
