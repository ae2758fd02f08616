// The form for a model that takes texts or images.

import { bars, markedText } from "./answers.js";
import { $, make, onSubmit, sum } from "./dom.js";
import { send } from "./reply.js";
import { routeOf } from "./server.js";

const SHOWN_LABELS = 5;

const dot = (a, b) => sum(a.map((value, index) => value * b[index]));
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
const say = (words) => make("p", { className: "quiet" }, words);

const classifyRoute = (model) => `${routeOf(model)}/classify`;
const labelBars = ({ results }) => [bars(results[0].map(({ label, score }) => [label, score]))];

// For each kind: the fields with their titles and samples, the request, and what its reply means.
const TASKS = {
  embedding: {
    text: ["Text", "How do I reset my password?"],
    lines: ["Compare it with these, one on each line",
      "I forgot my login details.\nHow do I change my email address?\nThe soup needs more salt."],
    route: () => "v1/embeddings",
    body: ({ model, text, lines }) => ({ model, input: [text, ...lines] }),
    explain({ data }, { lines }) {
      const [first, ...others] = data.map((each) => each.embedding);
      if (!others.length) return [say(`A vector of ${first.length} values.`)];
      const rows = others.map((vector, index) => [lines[index], cosine(first, vector)]);
      return [say("Cosine similarity"), bars(rows.sort((a, b) => b[1] - a[1]))];
    },
  },
  reranking: {
    text: ["Query", "How long do cats sleep?"],
    lines: ["Documents, one on each line",
      "Dogs need a walk every day.\nCats like to sleep in warm places.\nA cat sleeps about 15 hours a day."],
    route: () => "v1/rerank",
    body: ({ model, text, lines }) => ({ model, query: text, documents: lines }),
    explain: ({ results }) =>
      [say("Relevance"), bars(results.map((each) => [each.document.text, each.relevance_score]))],
  },
  "text-classification": {
    text: ["Text", "A warm and clever film that never drags."],
    route: classifyRoute,
    body: ({ text }) => ({ input: text, top_k: SHOWN_LABELS }),
    explain: labelBars,
  },
  "token-classification": {
    text: ["Text", "Marie Curie left Warsaw for the University of Paris."],
    route: classifyRoute,
    body: ({ text }) => ({ input: text }),
    explain: ({ results: [entities] }, { text }) =>
      [entities.length ? markedText(text, entities) : say("It finds no entities.")],
  },
  "image-classification": { route: classifyRoute, explain: labelBars },
};

let model, task;
// What has been typed for each model, by its name.
const drafts = new Map();

export const takesTask = ({ task }) => Boolean(task) && Object.hasOwn(TASKS, task.kind);

export function showTaskForm(shown) {
  [model, task] = [shown, TASKS[shown.task.kind]];
  $("route").textContent = `POST /${task.route(model)}`;
  for (const id of ["text", "lines"]) {
    const [title, sample] = task[id] ?? ["", ""], label = $(id).parentElement;
    label.hidden = !task[id];
    label.firstElementChild.textContent = title;
    $(id).value = drafts.get(model.name)?.[id] ?? sample;
  }
  $("text-controls").hidden = !task.text;
  $("drop").hidden = Boolean(task.text);
  $("preview").hidden = true;
}

function sendText() {
  const lines = $("lines").value.split("\n").filter((line) => line.trim());
  const given = { model: model.name, text: $("text").value, lines };
  // Left out, it is as the server was started.
  const truncate = $("truncate").checked || undefined;
  const body = JSON.stringify({ ...task.body(given), truncate });
  send(task.route(model), () => body, (reply) => task.explain(reply, given));
}

function sendImage(file) {
  URL.revokeObjectURL($("preview").src);
  Object.assign($("preview"), { src: URL.createObjectURL(file), alt: file.name, hidden: false });
  send(`${task.route(model)}?top_k=${SHOWN_LABELS}`, () => file, task.explain);
}

// An image may be dropped or pasted anywhere, since a drop that missed would leave the page.
function onTransfer(type, act) {
  addEventListener(type, (event) => {
    const transfer = event.dataTransfer ?? event.clipboardData;
    if (!$("drop").offsetParent || !transfer.types.includes("Files")) return;
    event.preventDefault();
    if (transfer.files.length) act?.(transfer.files[0]);
  });
}

onSubmit("task-form", () => task.text && sendText());
$("task-form").addEventListener("input", () =>
  drafts.set(model.name, { text: $("text").value, lines: $("lines").value }));
$("image").addEventListener("change", ({ target }) => {
  if (target.files.length) sendImage(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
});
$("preview").addEventListener("error", ({ target }) => (target.hidden = true));
onTransfer("dragover");
onTransfer("drop", sendImage);
onTransfer("paste", sendImage);
