// The chat box, for a model that generates text.

import { $, count, make, onSubmit } from "./dom.js";
import { call, messageOf } from "./server.js";

const ROUTE = "v1/chat/completions";

let model, underWay;
// Each model's conversation, by its name.
const conversations = new Map();

export const takesChat = ({ task }) => task?.kind === "generation";
export const stopChat = () => underWay?.abort();

function turnNode({ role, content }) {
  const part = (className, text) => make("p", { className, dir: "auto" }, text);
  return make("li", { className: role }, part("quiet", ""), part("", content));
}

export function showChat(shown) {
  model = shown;
  if (!conversations.has(model.name)) conversations.set(model.name, []);
  $("route").textContent = `POST /${ROUTE}`;
  $("turns").replaceChildren(...conversations.get(model.name).map(turnNode));
  $("chat-fault").textContent = $("chat-status").textContent = "";
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The answer broke off.");
    const found = (rest + value).split("\n\n");
    rest = found.pop();
    for (const event of found) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
}

// Fills in `answer` and its node as the tokens come, and gives a line about their speed.
async function stream(messages, answer, node, signal) {
  const options = { stream: true, stream_options: { include_usage: true } };
  const body = JSON.stringify({ model: model.name, messages, ...options });
  const reply = await call(ROUTE, { method: "POST", body, signal });
  if (!reply.ok) throw new Error(messageOf(await reply.text()));
  const [reasoning, content] = node.children, turns = $("turns");
  let first, reason, tokens;
  for await (const { error, choices, usage } of events(reply)) {
    if (error) throw new Error(error.message);
    first ??= performance.now();
    tokens = usage?.completion_tokens;
    for (const { delta, finish_reason } of choices) {
      // A reader who has scrolled up is left there.
      const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 8;
      if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
      if (delta.content) content.textContent = answer.content += delta.content;
      if (follows) turns.scrollTop = turns.scrollHeight;
      reason = finish_reason;
    }
  }
  const rate = tokens > 1 && `${((tokens - 1) * 1000 / (performance.now() - first)).toFixed(0)} a second`;
  return [count(tokens, "token"), rate, reason === "length" && "the context is full"]
    .filter(Boolean).join(" · ");
}

async function send() {
  const question = { role: "user", content: $("message").value };
  if (underWay || !question.content.trim()) return;
  const messages = conversations.get(model.name), answer = { role: "assistant", content: "" };
  const nodes = [question, answer].map(turnNode), { signal } = (underWay = new AbortController());
  $("turns").append(...nodes);
  $("turns").scrollTop = $("turns").scrollHeight;
  $("message").value = $("chat-fault").textContent = $("chat-status").textContent = "";
  $("chat-stop").hidden = false;
  try {
    $("chat-status").textContent = await stream([...messages, question], answer, nodes[1], signal);
  } catch (error) {
    if (!signal.aborted) $("chat-fault").textContent = error.message;
  }
  if (answer.content || $("chat-status").textContent) messages.push(question, answer);
  else {
    // Nothing came of it, so the question can be changed and sent again.
    if (nodes[0].isConnected) $("message").value ||= question.content;
    for (const node of nodes) node.remove();
  }
  $("chat-stop").hidden = true;
  underWay = undefined;
}

onSubmit("chat-form", send);
$("chat-stop").addEventListener("click", stopChat);
$("chat-clear").addEventListener("click", () => {
  stopChat();
  conversations.delete(model.name);
  showChat(model);
});
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
