// Talking to the server. Routes are relative, so that the page works under a proxy's prefix.

import { $ } from "./dom.js";

// The server is asked this often whether it is there, and has this long to say so.
const HEARTBEAT_MS = 3000;
const SILENT = "The server does not answer.";

export const routeOf = (model) => `models/${encodeURIComponent(model.name)}`;

export async function call(route, options) {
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

// OpenAI's routes nest the message, and a proxy's failure may be no JSON.
export function messageOf(text) {
  try {
    const { error } = JSON.parse(text);
    return error.message ?? error;
  } catch {
    return text;
  }
}

export async function get(route) {
  const reply = await call(route), text = await reply.text();
  if (!reply.ok) throw new Error(messageOf(text) || `${route}: status ${reply.status}`);
  return JSON.parse(text);
}

// Only the latest call with a name may show its outcome, and only until another model is shown.
const turns = new Map();
export const endTurns = () => turns.clear();
export function turn(name) {
  const mine = {};
  turns.set(name, mine);
  return () => turns.get(name) === mine;
}

export function watchServer(onReturn) {
  setTimeout(async () => {
    const signal = AbortSignal.timeout(HEARTBEAT_MS);
    const answers = await fetch("v2/health/live", { signal }).then((reply) => reply.ok, () => false);
    if (!answers) $("trouble").textContent = SILENT;
    else if ($("trouble").textContent === SILENT) onReturn();
    watchServer(onReturn);
  }, HEARTBEAT_MS);
}
