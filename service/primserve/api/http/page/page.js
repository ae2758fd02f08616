// A sample with more values than this is sent without being shown, and a huge one is not made.
const SHOWN_VALUES = 4096, MADE_VALUES = 2e7;
const SHOWN_CHARACTERS = 4000;
// The kinds that take the most time have a colour each, and the rest share one.
const COLOURS = 5;
const LOADING_POLL_MS = 1000;

const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const bytes = (n) => (n < 1e6 ? `${(n / 1e3).toFixed(1)} kB` : `${(n / 1e6).toFixed(1)} MB`);
const shapeText = (shape) => `[${shape.join(", ")}]`;
const routeOf = (model) => `models/${encodeURIComponent(model.name)}`;

let models = [], shown, shownAs, steps = [], shapes, sample = "", poll;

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
    throw new Error("The server does not answer.");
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

function showModels() {
  const link = (model) => `#${encodeURIComponent(model.name)}`;
  shown =
    models.find((model) => link(model) === location.hash) ??
    models.find((model) => model.name === shown?.name) ??
    models.find((model) => model.state === "ready") ??
    models[0];
  $("models").replaceChildren(
    ...models.map((model) =>
      make("a", { href: link(model), ariaCurrent: model === shown },
        model.name, make("small", { className: model.state }, model.state))),
  );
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
  $("body").value = sample = $("status").textContent = $("reply").textContent = "";
  if (ready) time(model);
}

async function time(model) {
  const isLatest = turn("time"), fields = [...$("dims").querySelectorAll("input")];
  const given = fields.filter((field) => field.value !== "");
  const query = new URLSearchParams(given.map((f) => ["dim", `${f.title}=${f.valueAsNumber}`]));
  steps = [];
  showSteps();
  $("stream-fault").textContent = "";
  $("total").textContent = "Timing…";
  const sizes = new Map(given.map((field) => [field.title, field.valueAsNumber]));
  const sized = ({ shape }) => shape.map((d) => (typeof d === "string" ? (sizes.get(d) ?? 1) : d));
  shapes = model.inputs.map(sized);
  try {
    const stream = await get(`${routeOf(model)}/stream?${query}`);
    if (!isLatest()) return;
    for (const { name, shape } of model.inputs) {
      shape.forEach((dim, axis) => sizes.set(dim, stream.shapes[name][axis]));
    }
    for (const field of fields) field.placeholder = sizes.get(field.title);
    [steps, shapes] = [stream.primitives, model.inputs.map(sized)];
    showSteps();
  } catch (error) {
    if (!isLatest()) return;
    $("total").textContent = "";
    $("stream-fault").textContent = error.message;
  }
  if ($("body").value === sample) {
    $("body").value = sample = sampleSize() <= SHOWN_VALUES ? sampleBody(model) : "";
  }
  $("body").placeholder = `Left empty, it sends ones in ${shapes.map(shapeText).join(", ")}.`;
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

const sampleSize = () => sum(shapes.map((shape) => shape.reduce((a, b) => a * b, 1)));

function sampleBody(model) {
  if (sampleSize() > MADE_VALUES) throw new Error("These shapes are too large to send as JSON.");
  const filled = ([n, ...rest], one) => (n === undefined ? one : Array(n).fill(filled(rest, one)));
  const inputs = model.inputs.map((t, i) => [t.name, filled(shapes[i], t.dtype === "boolean" || 1)]);
  return JSON.stringify({ inputs: Object.fromEntries(inputs) });
}

async function send(model, given) {
  const isLatest = turn("send");
  $("status").textContent = "Sending…";
  $("reply").textContent = "";
  try {
    const body = given || sampleBody(model), started = performance.now();
    const reply = await call(`${routeOf(model)}/infer`, { method: "POST", body });
    const text = await reply.text(), ms = performance.now() - started;
    if (!isLatest()) return;
    const rest = text.length - SHOWN_CHARACTERS;
    $("status").textContent = `${reply.status} after ${ms.toFixed(1)} ms`;
    $("status").className = reply.ok ? "ready" : "failed";
    $("reply").textContent = text.slice(0, SHOWN_CHARACTERS) + (rest > 0 ? `… and ${rest} more characters` : "");
  } catch (error) {
    if (isLatest()) Object.assign($("status"), { textContent: error.message, className: "failed" });
  }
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
$("slowest").addEventListener("change", () => steps.length && showSteps());
$("refresh").addEventListener("click", refresh);
addEventListener("hashchange", showModels);
refresh();
