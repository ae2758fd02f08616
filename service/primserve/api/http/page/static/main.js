// The list of models, and the facts of the one that is shown.

import { showChat, stopChat, takesChat } from "./chat.js";
import { $, count, make, onSubmit, shapeText } from "./dom.js";
import { clearReply } from "./reply.js";
import { endTurns, get, routeOf, watchServer } from "./server.js";
import { showStream } from "./stream.js";
import { showTaskForm, takesTask } from "./tasks.js";
import { showSample, showTensorForm } from "./tensors.js";

const LOADING_POLL_MS = 1000;

const bytes = (n) => (n < 1e6 ? `${(n / 1e3).toFixed(1)} kB` : `${(n / 1e6).toFixed(1)} MB`);

let models = [], shown, shownAs, poll;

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

function factsOf(model) {
  const { task } = model;
  const facts = [
    `version ${model.versions.at(-1)}`,
    model.precision,
    `${bytes(model.memory.weights)} of weights`,
  ];
  if (!task) return [...facts, model.batching ? "merges requests" : "runs requests singly"];
  return [
    task.kind.replace("-", " "),
    task.dimensions && count(task.dimensions, "dimension"),
    task.max_tokens && `up to ${count(task.max_tokens, "token")}`,
    ...facts,
  ];
}

function notesOf(model) {
  if (model.state === "unloaded") return [`PUT /${routeOf(model)} with no body loads it.`];
  const obstacle = model.task_obstacle && `It takes only tensors: ${model.task_obstacle}`;
  return [model.note, obstacle, ...(model.task?.assumptions ?? [])];
}

function showModel(model) {
  const ready = model.state === "ready", isChat = takesChat(model);
  const isTask = isChat || takesTask(model);
  $("name").textContent = model.name;
  $("facts").textContent = ready ? factsOf(model).filter(Boolean).join(" · ") : model.state;
  $("facts").title = (!isTask && model.batching_obstacle) || "";
  $("reason").textContent = model.reason ? `The last load failed: ${model.reason}` : "";
  $("note").textContent = notesOf(model).filter(Boolean).join("\n");
  $("tensors").replaceChildren(
    ...(isTask ? [] : ["input", "output"]).flatMap((kind) =>
      model[`${kind}s`].flatMap(({ name, dtype, shape }) => [
        make("span", { className: "quiet" }, kind),
        make("code", {}, name),
        make("code", { className: "quiet" }, `${dtype} ${shapeText(shape)}`),
      ])),
  );
  $("request").hidden = !ready;
  // A decoder's inputs are the engine's own, so there are no sizes to type.
  $("stream").hidden = !ready || isChat;

  // A refresh keeps what has been typed and timed, unless this is another model.
  const identity = JSON.stringify([model.name, model.versions, model.inputs, model.task]);
  if (identity === shownAs) return;
  shownAs = identity;
  endTurns();
  stopChat();
  clearReply();
  $("chat-form").hidden = !isChat;
  $("task-form").hidden = !isTask || isChat;
  $("tensor-form").hidden = isTask;
  if (!ready) return;
  if (isChat) return showChat(model);
  showStream(model, isTask ? () => {} : showSample);
  (isTask ? showTaskForm : showTensorForm)(model);
}

onSubmit("login", () => {
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  shownAs = undefined;
  refresh();
});
$("refresh").addEventListener("click", refresh);
addEventListener("hashchange", showModels);
refresh();
watchServer(refresh);
