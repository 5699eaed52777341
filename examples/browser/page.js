// Collects the strokes, shrinks them to 8×8 as the training images were made, and shows what the model says.

const SIDE = 8,
  CELL = 4; // the training images are bitmaps of 32×32, with the ink counted in cells of 4×4
const PEN = 5,
  WIDEST = 22; // in that bitmap's pixels

const [canvas, answer, list, status] = ["canvas", "output", "ol", "#status"].map((name) =>
  document.querySelector(name),
);
const meters = Array.from({ length: 10 }, () => list.appendChild(document.createElement("li"))).map((item) =>
  item.appendChild(document.createElement("meter")),
);
const bitmap = new OffscreenCanvas(SIDE * CELL, SIDE * CELL).getContext("2d", { willReadFrequently: true });
let strokes = [];

const model = await import("./build/digits/digits.js")
  .then(({ load }) => load())
  .catch((error) => {
    status.textContent = `The model did not load; run train.py first. ${error.message}`;
    throw error;
  });
status.textContent = "Ready.";

function paint(context, width, place) {
  context.clearRect(0, 0, context.canvas.width, context.canvas.height);
  Object.assign(context, { lineWidth: width, lineCap: "round", lineJoin: "round" });
  context.beginPath();
  for (const stroke of strokes) {
    context.moveTo(...place(stroke[0]));
    for (const point of stroke) context.lineTo(...place(point));
  }
  context.stroke();
}

/** The drawing, centred and as tall as the bitmap, as the share of ink in each cell. */
function ink() {
  const [[left, right], [top, bottom]] = [0, 1].map((axis) => {
    const values = strokes.flat().map((point) => point[axis]);
    return [Math.min(...values), Math.max(...values)];
  });
  const size = SIDE * CELL,
    down = (size - PEN) / Math.max(bottom - top, 1);
  const across = Math.min(down, (WIDEST - PEN) / Math.max(right - left, 1));
  paint(bitmap, PEN, ([x, y]) => [
    size / 2 + (x - (left + right) / 2) * across,
    size / 2 + (y - (top + bottom) / 2) * down,
  ]);
  const pixels = bitmap.getImageData(0, 0, size, size).data,
    cells = new Float32Array(SIDE * SIDE);
  for (let at = 0; at < size * size; at++) {
    cells[Math.floor(at / size / CELL) * SIDE + Math.floor((at % size) / CELL)] += pixels[4 * at + 3] / 255 / CELL ** 2;
  }
  return cells;
}

function show() {
  paint(canvas.getContext("2d"), 18, (point) => point);
  const chances = strokes.length ? model.run(ink()).data : new Float32Array(10);
  meters.forEach((meter, digit) => (meter.value = chances[digit]));
  answer.value = strokes.length ? chances.indexOf(Math.max(...chances)) : "";
}

canvas.addEventListener("pointerdown", (event) => {
  canvas.setPointerCapture(event.pointerId);
  strokes.push([[event.offsetX, event.offsetY]]);
  show();
});
canvas.addEventListener("pointermove", (event) => {
  if (!canvas.hasPointerCapture(event.pointerId)) return;
  strokes.at(-1).push([event.offsetX, event.offsetY]);
  show();
});
document.querySelector("button").addEventListener("click", () => {
  strokes = [];
  show();
});
