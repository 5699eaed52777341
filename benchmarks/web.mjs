// Does the timing for web.py, in Node or in a browser. It lies in a folder with the peer and a folder for each row.

const WARM_UP = 0.5; // seconds, in which the engine optimises the code that is hot
const TURN = 0.04;

const inNode = globalThis.process !== undefined;
const ort = await import(`./peer/dist/ort.${inNode ? "node" : "wasm"}.min.mjs`);
ort.env.wasm.numThreads = 1;

const now = () => performance.now() / 1000;

async function read(file) {
  const address = new URL(file, import.meta.url);
  if (!inNode) return (await fetch(address)).arrayBuffer();
  return Uint8Array.from((await import("node:fs")).readFileSync(address)).buffer;
}

// Each gives a function that makes so many calls, and gives the last result.
const contenders = {
  async ours(row, data, shape) {
    const model = await (await import(`./${row}/model/model.js`)).load(), input = { data, shape };
    return (calls) => {
      while (--calls) model.run(input);
      return model.run(input).data;
    };
  },
  async peer(row, data, shape) {
    const options = { executionProviders: ["wasm"], graphOptimizationLevel: "all" };
    const session = await ort.InferenceSession.create(await read(`${row}/model.onnx`), options);
    const feeds = { [session.inputNames[0]]: new ort.Tensor("float32", data, shape) };
    return async (calls) => {
      while (--calls) await session.run(feeds);
      return (await session.run(feeds))[session.outputNames[0]].data;
    };
  },
};

async function secondsPerCall(repeat, seconds) {
  for (let calls = 1; ; calls *= 2) {
    const start = now();
    await repeat(calls);
    if (now() - start > seconds / 2) return (now() - start) / calls;
  }
}

/** For each contender, the seconds of a call in each round. */
export async function race(row, shape, rounds) {
  const [input, expected] = [await read(`${row}/input`), await read(`${row}/expected`)].map((x) => new Float32Array(x));
  const tolerance = 1e-4 * expected.reduce((largest, x) => Math.max(largest, Math.abs(x)), 0);
  const found = {}, turns = [];
  for (const [name, prepare] of Object.entries(contenders)) {
    const repeat = await prepare(row, input, shape), got = await repeat(1);
    found[name] = [];
    if (got.length !== expected.length || !got.every((x, i) => Math.abs(x - expected[i]) <= tolerance)) {
      throw new Error(`${name} gave a wrong result for ${row}`);
    }
    await secondsPerCall(repeat, WARM_UP);
    turns.push(async () => found[name].push(await secondsPerCall(repeat, TURN)));
  }
  for (let round = 0; round < rounds; round++) for (const turn of turns.reverse()) await turn();
  return found;
}
