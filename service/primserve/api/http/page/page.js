// A sample with more values than this is sent without being shown, and a huge one is not made.
const SHOWN_VALUES = 4096, MADE_VALUES = 2e7;
const SHOWN_CHARACTERS = 4000;
// The kinds that take the most time have a colour each, and the rest share one.
const COLOURS = 5;
const LOADING_POLL_MS = 1000;
// The server is asked this often whether it is there, and has this long to say so.
const HEARTBEAT_MS = 3000;
const SILENT = "The server does not answer.";
// The values that are named for each output.
const BEST = 3;

const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const bytes = (n) => (n < 1e6 ? `${(n / 1e3).toFixed(1)} kB` : `${(n / 1e6).toFixed(1)} MB`);
const shapeText = (shape) => `[${shape.join(", ")}]`;
const routeOf = (model) => `models/${encodeURIComponent(model.name)}`;

let models = [], shown, shownAs, steps = [], sample = "", poll;
// The sizes that the server chose for free dimensions, and what the model's folder offers.
let chosen, example;
// What has been typed for each model, by its name.
const drafts = new Map();

// Every string becomes a text node, so a name from a model is never markup.
function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Routes are relative, so that the page works under a proxy's prefix.
async function call(route, options) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const reply = await fetch(route, { ...options, headers }).catch(() => {
    throw new Error(SILENT);
  });
  if (reply.status === 401) {
    document.querySelector("main").hidden = true;
    $("login").hidden = false;
    $("key").focus();
    throw new Error(key ? "The server refused that key." : "");
  }
  return reply;
}

async function get(route) {
  const reply = await call(route);
  const body = await reply.json().catch(() => ({}));
  if (!reply.ok) throw new Error(body.error ?? `${route}: status ${reply.status}`);
  return body;
}

// Only the latest call with a name may show its outcome, and only for the model that it began with.
const turns = {};
function turn(name) {
  const mine = (turns[name] = {}), began = shownAs;
  return () => turns[name] === mine && shownAs === began;
}

async function refresh() {
  clearTimeout(poll);
  try {
    const { version } = await get("version");
    const [{ engines }, listed] = await Promise.all([get("engines"), get("models")]);
    const parts = engines.flatMap((e) => [e.kind.toUpperCase(), e.isa, count(e.threads, "thread")]);
    $("engine").textContent = [version, ...parts].join(" · ");
    models = listed.models;
  } catch (error) {
    $("trouble").textContent = error.message;
    return;
  }
  $("trouble").textContent = "";
  $("login").hidden = true;
  document.querySelector("main").hidden = false;
  showModels();
  if (models.some((model) => model.state === "loading")) poll = setTimeout(refresh, LOADING_POLL_MS);
}

async function heartbeat() {
  const signal = AbortSignal.timeout(HEARTBEAT_MS);
  const answers = await fetch("v2/health/live", { signal }).then((reply) => reply.ok, () => false);
  if (!answers) $("trouble").textContent = SILENT;
  else if ($("trouble").textContent === SILENT) refresh();
  setTimeout(heartbeat, HEARTBEAT_MS);
}

function showModels() {
  const link = (model) => `#${encodeURIComponent(model.name)}`;
  shown =
    models.find((model) => link(model) === location.hash) ??
    models.find((model) => model.name === shown?.name) ??
    models.find((model) => model.state === "ready") ??
    models[0];
  const focused = $("models").contains(document.activeElement) && document.activeElement.hash;
  $("models").replaceChildren(
    ...models.map((model) =>
      make("a", { href: link(model), ariaCurrent: model === shown },
        model.name, make("small", { className: model.state }, model.state))),
  );
  [...$("models").children].find((each) => each.hash === focused)?.focus();
  $("empty").hidden = Boolean(shown);
  $("model").hidden = !shown;
  $("upload").textContent = `curl -T model.onnx ${new URL("models/mine", location)}`;
  if (shown) showModel(shown);
  else shownAs = undefined;
}

function showModel(model) {
  const ready = model.state === "ready";
  const facts = [
    `version ${model.versions.at(-1)}`,
    model.precision,
    `${bytes(model.memory.weights)} of weights`,
    model.batching ? "merges requests" : "runs requests singly",
  ];
  $("name").textContent = model.name;
  $("facts").textContent = ready ? facts.filter(Boolean).join(" · ") : model.state;
  $("facts").title = model.batching_obstacle ?? "";
  $("reason").textContent = model.reason ? `The last load failed: ${model.reason}` : "";
  $("note").textContent =
    model.state === "unloaded" ? `PUT /${routeOf(model)} with no body loads it.` : model.note;
  $("tensors").replaceChildren(
    ...["input", "output"].flatMap((kind) =>
      model[`${kind}s`].flatMap(({ name, dtype, shape }) => [
        make("span", { className: "quiet" }, kind),
        make("code", {}, name),
        make("code", { className: "quiet" }, `${dtype} ${shapeText(shape)}`),
      ])),
  );
  $("stream").hidden = $("request").hidden = !ready;

  // A refresh keeps what has been typed and timed, unless this is another model.
  const identity = JSON.stringify([model.name, model.versions, model.inputs]);
  if (identity === shownAs) return;
  shownAs = identity;
  const free = model.inputs.flatMap((input) => input.shape).filter((d) => typeof d === "string");
  $("dims").replaceChildren(
    ...[...new Set(free)].map((dim) =>
      make("label", { className: "quiet" },
        `${dim} `, make("input", { type: "number", min: 0, title: dim }))),
  );
  $("route").textContent = `POST /${routeOf(model)}/infer`;
  $("body").value = drafts.get(model.name) ?? "";
  [sample, chosen, example] = ["", new Map(), { request: null, labels: {} }];
  showReply("", "");
  if (ready) begin(model);
}

async function begin(model) {
  const isLatest = turn("example");
  time(model);
  const found = await get(`${routeOf(model)}/example`).catch(() => example);
  if (!isLatest()) return;
  example = found;
  if (example.request) showSample(model);
}

const typedSizes = () =>
  [...$("dims").querySelectorAll("input")]
    .filter((field) => field.value !== "")
    .map((field) => [field.title, field.valueAsNumber]);

function shapesOf(model) {
  const sizes = new Map([...chosen, ...typedSizes()]);
  const size = (dim) => (typeof dim === "string" ? (sizes.get(dim) ?? 1) : dim);
  return model.inputs.map(({ shape }) => shape.map(size));
}

// Leaves alone what the user has typed.
function showSample(model) {
  if ($("body").value === sample) {
    const isValid = $("timing").checkValidity();
    const ones = () => (isValid && sampleSize(model) <= SHOWN_VALUES ? sampleBody(model) : "");
    $("body").value = (typedSizes().length ? null : example.request) ?? ones();
    sample = $("body").value;
  }
  const shapes = shapesOf(model).map(shapeText).join(", ");
  $("body").placeholder = `Left empty, it sends ones in ${shapes}.`;
}

async function time(model) {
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
    for (const field of $("dims").querySelectorAll("input")) {
      field.placeholder = chosen.get(field.title) ?? "";
    }
    steps = stream.primitives;
    showSteps();
  } catch (error) {
    if (!isLatest()) return;
    $("total").textContent = "";
    $("stream-fault").textContent = error.message;
  }
  showSample(model);
}

function showSteps() {
  const timeOf = (some) => sum(some.map((step) => step.milliseconds));
  const total = timeOf(steps), longest = Math.max(...steps.map((step) => step.milliseconds));
  const kinds = [...new Set(steps.map((step) => step.primitive))]
    .map((kind) => [kind, timeOf(steps.filter((step) => step.primitive === kind))])
    .sort((a, b) => b[1] - a[1]);
  const colour = (kind) => `kind${Math.min(kinds.findIndex(([k]) => k === kind), COLOURS)}`;
  const percent = (part, whole) => (whole ? (100 * part) / whole : 0);
  const block = (className, width) => make("div", { className, style: `width: ${width}%` });
  const rate = (flops, ms) => (flops && ms ? (flops / ms / 1e6).toFixed(1) : "");

  const overall = rate(sum(steps.map((step) => step.flops)), total);
  $("total").textContent =
    `${count(steps.length, "primitive")} in ${total.toFixed(3)} ms` +
    `${overall && `, ${overall} GFLOP/s`}, on inputs of ones`;
  $("shares").replaceChildren(...kinds.map(([kind, ms]) => block(colour(kind), percent(ms, total))));
  $("legend").replaceChildren(
    ...kinds.map(([kind, ms]) =>
      make("span", { className: colour(kind) }, `${kind} ${percent(ms, total).toFixed(1)}%`)),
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
        cell(block(`bar ${colour(step.primitive)}`, percent(step.milliseconds, longest))),
        cell(step.milliseconds.toFixed(total < 1 ? 4 : 3)),
        cell(rate(step.flops, step.milliseconds)));
    }),
  );
}

const sampleSize = (model) => sum(shapesOf(model).map((shape) => shape.reduce((a, b) => a * b, 1)));

function sampleBody(model) {
  const shapes = shapesOf(model);
  if (sampleSize(model) > MADE_VALUES) throw new Error("These shapes are too large to send as JSON.");
  const filled = ([n, ...rest], one) => (n === undefined ? one : Array(n).fill(filled(rest, one)));
  const inputs = model.inputs.map((t, i) => [t.name, filled(shapes[i], t.dtype === "boolean" || 1)]);
  return JSON.stringify({ inputs: Object.fromEntries(inputs) });
}

// The largest values of an output's first row, which for a classifier are its answer.
function summary(name, values) {
  const shape = [];
  let row = [values];
  for (; Array.isArray(row[0]); row = row[0]) shape.push(row[0].length);
  const labels = Object.hasOwn(example.labels, name) ? example.labels[name] : [];
  const best = row.map((value, index) => [Number(value), index]).sort((a, b) => b[0] - a[0]);
  const named = best.slice(0, BEST).map(([value, index]) =>
    `${labels[index] || `#${index}`} (${Number(value.toPrecision(4))})`);
  const where = shape.slice(0, -1).some((size) => size > 1) ? " in its first row" : "";
  return make("p", {}, make("code", {}, `${name} ${shapeText(shape)}`),
    named.length ? ` is largest${where} at ${named.join(", ")}` : " is empty");
}

function showReply(status, className, text = "", outputs = {}) {
  Object.assign($("status"), { textContent: status, className });
  const rest = text.length - SHOWN_CHARACTERS;
  $("reply").textContent =
    text.slice(0, SHOWN_CHARACTERS) + (rest > 0 ? `… and ${rest} more characters` : "");
  $("answer").replaceChildren(...Object.entries(outputs).map((each) => summary(...each)));
  URL.revokeObjectURL($("download").href);
  $("download").hidden = className !== "ready";
  $("download").href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
}

async function send(model, given) {
  const isLatest = turn("send");
  showReply("Sending…", "quiet");
  try {
    const body = given || sampleBody(model), started = performance.now();
    const reply = await call(`${routeOf(model)}/infer`, { method: "POST", body });
    const text = await reply.text(), ms = performance.now() - started;
    if (!isLatest()) return;
    const status = `${reply.status} after ${ms.toFixed(1)} ms`;
    // A proxy's failure may be no JSON.
    const parsed = reply.headers.get("content-type") === "application/json" ? JSON.parse(text) : {};
    if (reply.ok) showReply(status, "ready", text, parsed.outputs);
    else showReply(status, "failed", parsed.error ?? text);
  } catch (error) {
    if (!isLatest()) return;
    showReply(error.message, "failed");
  }
  $("request").scrollIntoView({ block: "end" });
}

function onSubmit(id, act) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

onSubmit("login", () => {
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  shownAs = undefined;
  refresh();
});
onSubmit("timing", () => time(shown));
onSubmit("request", () => send(shown, $("body").value.trim()));
$("file").addEventListener("change", async ({ target }) => {
  if (target.files.length) await send(shown, target.files[0]);
  target.value = ""; // so that the same file can be chosen again
});
$("dims").addEventListener("input", () => showSample(shown));
$("body").addEventListener("input", () => drafts.set(shown.name, $("body").value));
$("slowest").addEventListener("change", () => steps.length && showSteps());
$("refresh").addEventListener("click", refresh);
addEventListener("hashchange", showModels);
refresh();
setTimeout(heartbeat, HEARTBEAT_MS);
