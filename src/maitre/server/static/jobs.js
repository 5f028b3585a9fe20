// Jobs: how many there are, those that wait for a person's answer, and the latest.

import { badge, card, el, field, fill, form, note, stat } from "./dom.js";
import { count, duration, usd } from "./format.js";
import { action, api, tell } from "./gateway.js";
import { code, rowsBy, unread } from "./parts.js";
import { kept, keyed } from "./patch.js";

const STATES = {
  pending: ["pending"],
  in_flight: ["running", "good"],
  queued_batch: ["in a batch", "good"],
  needs_input: ["to answer", "warn"],
  done: ["done", "good"],
  failed: ["failed", "bad"],
  rejected: ["rejected", "bad"],
  cancelled: ["cancelled"],
};
const LONGEST_QUESTION = 20_000;

export function jobs({ jobs, at }) {
  if (unread(jobs)) return unread(jobs);
  const { counts, asking, latest } = jobs;
  const age = (job) => `${duration((Date.parse(at) - Date.parse(job.created)) / 1000)} ago`;
  const none = ["No jobs. A job is a call that outlives its client and a crash: ", code("maitre batch FILE -o FILE"), " submits some."];
  const columns = [...COLUMNS, ["Submitted", age, "number"], ["", actions, "number"]];
  const more = counts.needs_input - asking.length;
  return [
    el(
      "div",
      { class: "columns figures" },
      stat("Pending", count(counts.pending), "waiting on disk"),
      stat("Running", count(counts.in_flight + counts.queued_batch), `${count(counts.queued_batch)} in provider batches`),
      stat("To answer", count(counts.needs_input), "by a person"),
      stat("Done", count(counts.done), `${count(counts.cancelled)} cancelled`),
      stat("Failed", count(counts.failed), `${count(counts.rejected)} rejected`),
    ),
    asking.length > 0 &&
      keyed("asking", card("Waiting for an answer", asking.map(question), more > 0 && note(`${count(more)} older ones follow these.`))),
    keyed("latest", card("Latest jobs", rowsBy("id", columns, latest, none))),
  ];
}

/** All the text in a request's prompt, whatever its dialect. */
function words(part) {
  if (typeof part === "string") return [part];
  if (Array.isArray(part)) return part.flatMap(words);
  return part ? words(part.messages ?? part.input ?? part.prompt ?? part.content ?? part.text) : [];
}

function question(job) {
  const text = el("blockquote", {}, "…");
  const cut = (whole) => (whole.length > LONGEST_QUESTION ? `…${whole.slice(-LONGEST_QUESTION)}` : whole);
  queueMicrotask(async () => {
    if (!text.isConnected) return; // the page has this question already
    const asked = api("GET", ["jobs", job.id], undefined, "?result=false");
    fill(text, await asked.then(({ request }) => cut(words(request).join("\n\n")), (error) => error.message));
  });
  async function answer(given) {
    await api("POST", ["jobs", job.id, "answer"], { text: given.text ?? "" });
    tell(`Answered ${job.caller}.`);
  }
  const box = field("Your answer", el("textarea", { name: "text", rows: 2, required: true }));
  const head = el("div", { class: "tools apart" }, note(`${job.caller} asks`), actions(job));
  return kept(job.id, el("article", { class: "question" }, head, text, form("Answer", answer, box)));
}

function actions(job) {
  if (!job.finished) {
    const ask = `Cancel this job of ${job.caller}?\n${job.id}`;
    return action("Cancel", "DELETE", ["jobs", job.id], { ask, done: (now) => `The job is ${STATES[now.status][0]}.` });
  }
  const again = ["failed", "cancelled"].includes(job.status) && job.priority != null;
  return again && action("Retry", "POST", ["jobs", job.id, "retry"], { done: () => "The job is pending again." });
}

const COLUMNS = [
  ["Job", (job) => [job.caller, note(job.id)]],
  ["State", (job) => [badge(...STATES[job.status]), (job.waiting || job.error) && note(job.waiting || job.error.message)]],
  ["Model", (job) => job.model ?? job.requested_model],
  ["Attempts", (job) => `${job.attempts} of ${job.max_attempts}`, "number"],
  ["Cost", (job) => (job.status === "done" ? usd(job.cost_usd) : "–"), "number"],
];
