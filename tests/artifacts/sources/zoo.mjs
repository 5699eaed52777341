// Reads the inputs of tests/artifacts/zoo.py, and writes the results.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [folder, from, to] = process.argv.slice(2);
const { load, loadSync } = await import(pathToFileURL(`${folder}/zoo.js`));
const model = await load(),
  values = new Float32Array(Uint8Array.from(readFileSync(from)).buffer);
let at = 0;
const next = (count) => values.subarray(at, (at += count));

const results = [
  model.mlp(next(3 * 40)),
  model.kws(next(490)),
  model.encoder({ data: next(13 * 32), shape: [1, 13, 32] }),
];
assert.deepEqual(
  results.map(({ shape }) => shape),
  [
    [3, 5],
    [1, 12],
    [1, 13, 32],
  ],
);

const streams = Array.from({ length: 4 }, () => Array.from({ length: 5 }, () => next(24)));
const lone = loadSync(readFileSync(`${folder}/zoo.wasm`));
const alone = streams.flatMap((frames) => (lone.reset(), frames.map((frame) => lone.stream(frame))));
const sessions = [],
  inTurns = [];
for (let step = 0; step < 5; step++) {
  streams.forEach((frames, i) => {
    sessions[i] ??= model.session();
    inTurns[5 * i + step] = { data: sessions[i].stream(frames[step], { out: new Float32Array(20) }) };
  });
  model.mlp(new Float32Array(40 * 5000 * step)); // the memory grows between the calls
}
writeFileSync(to, Float32Array.from([...results, ...alone, ...inTurns].flatMap(({ data }) => [...data])));
