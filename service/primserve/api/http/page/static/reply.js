// Sends a request, and shows its answer, its JSON or its failure.

import { $ } from "./dom.js";
import { call, messageOf, turn } from "./server.js";

const SHOWN_CHARACTERS = 4000;

function show({ status = "", className = "quiet", fault = "", answer = [], text = "" }) {
  Object.assign($("status"), { textContent: status, className });
  $("fault").textContent = fault;
  $("answer").replaceChildren(...answer);
  const rest = text.length - SHOWN_CHARACTERS;
  $("reply").textContent =
    text.slice(0, SHOWN_CHARACTERS) + (rest > 0 ? `… and ${rest} more characters` : "");
  $("raw").hidden = $("download").hidden = !text;
  URL.revokeObjectURL($("download").href);
  $("download").href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
}

export const clearReply = () => show({});

// `makeBody` may throw, and `explain` turns the reply's JSON into nodes.
export async function send(route, makeBody, explain) {
  const isLatest = turn("send");
  show({ status: "Sending…" });
  try {
    const body = makeBody(), started = performance.now();
    const reply = await call(route, { method: "POST", body });
    const text = await reply.text(), ms = performance.now() - started;
    if (!isLatest()) return;
    const status = `${reply.status} after ${ms.toFixed(1)} ms`;
    if (reply.ok) show({ status, className: "ready", answer: explain(JSON.parse(text)), text });
    else show({ status, className: "failed", fault: messageOf(text) });
  } catch (error) {
    if (!isLatest()) return;
    show({ fault: error.message });
  }
  $("outcome").scrollIntoView({ block: "nearest" });
}

// Enter alone begins a new line in a text area.
$("request").addEventListener("keydown", ({ key, ctrlKey, metaKey, target }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) target.form?.requestSubmit();
});
