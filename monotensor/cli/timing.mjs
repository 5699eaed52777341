// Times one entry point of a JavaScript module for timing.py, and prints the seconds of each call.

const { address, entry, given, seconds, fewest, most } = JSON.parse(process.argv[2]);

function made({ array, shape, length, fill, items, keys }) {
  if (items) {
    const values = items.map((item) => item && made(item));
    return keys ? Object.fromEntries(keys.map((key, i) => [key, values[i]])) : values;
  }
  const data = new globalThis[array](length);
  return { shape, data: array.startsWith("Float") ? data.map(Math.random) : fill ? data.fill(1) : data };
}

const inputs = made(given), times = [];
let model;
try {
  model = await (await import(address)).load();
  model[entry](...inputs);
  model.reset();
} catch (error) {
  console.error(error.message);
  process.exit(1);
}
const end = performance.now() + 1000 * seconds;
while (times.length < fewest || (performance.now() < end && times.length < most)) {
  const start = performance.now();
  try {
    model[entry](...inputs);
    times.push((performance.now() - start) / 1000);
  } catch {
    model.reset(); // a cache has filled up
  }
}
console.log(JSON.stringify(times));
