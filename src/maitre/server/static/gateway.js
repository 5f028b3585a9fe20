// Talking to the gateway. The key stays in this tab, and travels only in a header.

import { button, el, fill, request } from "./dom.js";
import { keyed } from "./patch.js";

const SILENCE = 45_000;
const output = document.querySelector("output");
let fading;

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (text) => (text ? sessionStorage.setItem("key", text) : sessionStorage.removeItem("key")),
};
const headers = () => (key.get() ? { "x-maitre-key": key.get() } : {});

/** `parts` are those of the path under /maitre/. */
export const api = (method, parts, body, query = "") =>
  request(method, `maitre/${parts.map(encodeURIComponent).join("/")}${query}`, { body, headers: headers() });

/** Snapshots, until the stream ends. A refusal has the gateway's message, and its `status`. */
export async function* snapshots(stop) {
  const response = await fetch("maitre/events", { headers: headers(), signal: stop.signal, cache: "no-store" });
  if (!response.ok) throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const watchdog = setTimeout(() => stop.abort(), SILENCE);
    const { value, done } = await reader.read().finally(() => clearTimeout(watchdog));
    if (done) return;
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    if (events.length) yield JSON.parse(events.at(-1).replace(/^event: snapshot\ndata: /, ""));
  }
}

export function tell(text, tone = "") {
  fill(output, el("p", { class: tone }, text));
  clearTimeout(fading);
  fading = setTimeout(() => fill(output), 5000);
}

/** A button that sends one request. With `ask`, it asks first. `done` words the answer. */
export function action(text, method, parts, { ask, done }) {
  async function run() {
    if (ask && !confirm(ask)) return;
    await api(method, parts).then((answer) => tell(done(answer)), (error) => tell(error.message, "bad"));
  }
  return keyed(parts.join("/"), button(text, run, "quiet"));
}
