// The form for a model that takes tensors.

import { bars, numberText } from "./answers.js";
import { $, make, onSubmit, shapeText, sum } from "./dom.js";
import { send } from "./reply.js";
import { get, routeOf, turn } from "./server.js";
import { inputShapes, typedSizes } from "./stream.js";

// A sample with more values than this is sent without being shown, and a huge one is not made.
const SHOWN_VALUES = 4096, MADE_VALUES = 2e7;
// The values that are named for each output.
const BEST = 5;
const ONES = { boolean: true, string: "1" };

// `example` is what the model's folder offers, and `sample` is what was last filled in.
let model, example, sample;
// What has been typed for each model, by its name.
const drafts = new Map();

export async function showTensorForm(shown) {
  const isLatest = turn("example");
  [model, example, sample] = [shown, { request: null, labels: {} }, ""];
  $("route").textContent = `POST /${routeOf(model)}/infer`;
  $("body").value = drafts.get(model.name) ?? "";
  const found = await get(`${routeOf(model)}/example`).catch(() => example);
  if (!isLatest()) return;
  example = found;
  if (example.request) showSample();
}

// Leaves alone what the user has typed.
export function showSample() {
  if ($("body").value === sample) {
    const isValid = $("timing").checkValidity();
    const ones = () => (isValid && sampleSize() <= SHOWN_VALUES ? sampleBody() : "");
    $("body").value = (typedSizes().length ? null : example.request) ?? ones();
    sample = $("body").value;
  }
  $("body").placeholder = `Left empty, it sends ones in ${inputShapes().map(shapeText).join(", ")}.`;
}

const sampleSize = () => sum(inputShapes().map((shape) => shape.reduce((a, b) => a * b, 1)));

function sampleBody() {
  const shapes = inputShapes();
  if (sampleSize() > MADE_VALUES) throw new Error("These shapes are too large to send as JSON.");
  const filled = ([n, ...rest], one) => (n === undefined ? one : Array(n).fill(filled(rest, one)));
  const inputs = model.inputs.map((t, i) => [t.name, filled(shapes[i], ONES[t.dtype] ?? 1)]);
  return JSON.stringify({ inputs: Object.fromEntries(inputs) });
}

// The largest values of an output's first row, which for a classifier are its answer.
function summary([name, values]) {
  const shape = [];
  let row = [values];
  for (; Array.isArray(row[0]); row = row[0]) shape.push(row[0].length);
  // Axes of size 1 after the classes, as a last convolution leaves them, make no rows.
  const axis = shape.findLastIndex((size) => size > 1);
  if (axis > 0 && row.length === 1) {
    row = shape.slice(0, axis).reduce((level) => level[0], values).flat(Infinity);
  }
  const where = shape.slice(0, Math.max(axis, 0)).some((size) => size > 1) ? " in its first row" : "";
  const title = (words) => make("p", {}, make("code", {}, `${name} ${shapeText(shape)}`), words);
  if (!row.length) return [title(" is empty")];

  // Strings and whole numbers are answers already, and not the scores of classes.
  const { dtype } = model.outputs.find((output) => output.name === name) ?? {};
  if (row.length === 1 || ["string", "boolean", "s32", "s64"].includes(dtype)) {
    const shown = row.slice(0, BEST).map((v) => (typeof v === "number" ? numberText(v) : v));
    return [title(`${where} is ${shown.join(", ")}${row.length > BEST ? ", …" : ""}`)];
  }
  const labels = Object.hasOwn(example.labels, name) ? example.labels[name] : [];
  const best = row.map((value, index) => [labels[index] || `#${index}`, Number(value)]);
  return [title(` is largest${where} at`), bars(best.sort((a, b) => b[1] - a[1]).slice(0, BEST))];
}

const infer = (given) =>
  send(`${routeOf(model)}/infer`, () => given || sampleBody(),
    ({ outputs }) => Object.entries(outputs).flatMap(summary));

onSubmit("tensor-form", () => infer($("body").value.trim()));
$("file").addEventListener("change", async ({ target }) => {
  if (target.files.length) await infer(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
});
$("body").addEventListener("input", () => drafts.set(model.name, $("body").value));
