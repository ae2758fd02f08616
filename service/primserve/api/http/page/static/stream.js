// The time of each primitive, for the sizes that are typed beside it.

import { $, block, colour, count, make, onSubmit, shapeText, sum } from "./dom.js";
import { get, routeOf, turn } from "./server.js";

// One token, which the server would choose, says little about a text's time.
const SENTENCE_TOKENS = 16;

let model, onResize, steps = [];
// The sizes that the server chose for the free dimensions that were left empty.
let chosen;

const sizeFields = () => [...$("dims").querySelectorAll("input")];

export const typedSizes = () =>
  sizeFields().filter((field) => field.value !== "").map((field) => [field.title, field.valueAsNumber]);

export function inputShapes() {
  const sizes = new Map([...chosen, ...typedSizes()]);
  const size = (dim) => (typeof dim === "string" ? (sizes.get(dim) ?? 1) : dim);
  return model.inputs.map(({ shape }) => shape.map(size));
}

// `listener` is called whenever `inputShapes` may have changed.
export function showStream(shown, listener) {
  [model, onResize, chosen] = [shown, listener, new Map()];
  const free = model.inputs.flatMap((input) => input.shape).filter((d) => typeof d === "string");
  const start = (dim) => (model.task && dim === "tokens" ? SENTENCE_TOKENS : "");
  $("dims").replaceChildren(
    ...[...new Set(free)].map((dim) =>
      make("label", { className: "quiet" },
        `${dim} `, make("input", { type: "number", min: 0, title: dim, value: start(dim) }))),
  );
  time();
}

async function time() {
  const isLatest = turn("time"), typed = new Map(typedSizes());
  const query = new URLSearchParams([...typed].map((pair) => ["dim", pair.join("=")]));
  steps = [];
  showSteps();
  $("stream-fault").textContent = "";
  $("total").textContent = "Timing…";
  try {
    const stream = await get(`${routeOf(model)}/stream?${query}`);
    if (!isLatest()) return;
    for (const { name, shape } of model.inputs) {
      shape.forEach((dim, axis) => typed.has(dim) || chosen.set(dim, stream.shapes[name][axis]));
    }
    for (const field of sizeFields()) field.placeholder = chosen.get(field.title) ?? "";
    steps = stream.primitives;
    showSteps();
  } catch (error) {
    if (!isLatest()) return;
    $("total").textContent = "";
    $("stream-fault").textContent = error.message;
  }
  onResize();
}

function showSteps() {
  const timeOf = (some) => sum(some.map((step) => step.milliseconds));
  const total = timeOf(steps), longest = Math.max(...steps.map((step) => step.milliseconds));
  const kinds = [...new Set(steps.map((step) => step.primitive))]
    .map((kind) => [kind, timeOf(steps.filter((step) => step.primitive === kind))])
    .sort((a, b) => b[1] - a[1]);
  const colourOf = (kind) => colour(kinds.findIndex(([k]) => k === kind));
  const percent = (part, whole) => (whole ? (100 * part) / whole : 0);
  const rate = (flops, ms) => (flops && ms ? (flops / ms / 1e6).toFixed(1) : "");

  const overall = rate(sum(steps.map((step) => step.flops)), total);
  $("total").textContent =
    `${count(steps.length, "primitive")} in ${total.toFixed(3)} ms` +
    `${overall && `, ${overall} GFLOP/s`}, on inputs of ones`;
  $("shares").replaceChildren(...kinds.map(([kind, ms]) => block(colourOf(kind), percent(ms, total))));
  $("legend").replaceChildren(
    ...kinds.map(([kind, ms]) =>
      make("span", { className: colourOf(kind) }, `${kind} ${percent(ms, total).toFixed(1)}%`)),
  );

  const numbered = [...steps.entries()];
  if ($("slowest").checked) numbered.sort((a, b) => b[1].milliseconds - a[1].milliseconds);
  const cell = (...children) => make("td", {}, ...children);
  $("steps").replaceChildren(
    ...numbered.map(([index, step]) => {
      const roles = Object.entries(step.layouts);
      const fused = step.post_ops.map((name) => name.replace(/^(eltwise|binary)_/, ""));
      const title = roles.map(([role, how]) => `${role} ${shapeText(step.shapes[role])} ${how}`);
      return make("tr", {},
        cell(index + 1),
        cell(step.primitive, ...fused.map((name) => make("span", { className: "fused" }, name)),
          make("small", { title: step.name }, `${step.op} ${step.name}`)),
        cell(make("code", {}, step.implementation),
          make("small", { title: title.join("\n") },
            roles.map((pair) => pair.join("\u00a0")).join(", "))),
        cell(block(`bar ${colourOf(step.primitive)}`, percent(step.milliseconds, longest))),
        cell(step.milliseconds.toFixed(total < 1 ? 4 : 3)),
        cell(rate(step.flops, step.milliseconds)));
    }),
  );
}

onSubmit("timing", time);
$("dims").addEventListener("input", () => onResize());
$("slowest").addEventListener("change", () => steps.length && showSteps());
