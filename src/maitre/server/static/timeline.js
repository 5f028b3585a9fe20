// Sessions on slots, over the last while. A lease is a pale bar, and its calls are the solid parts.

import { el, note } from "./dom.js";
import { plural } from "./format.js";
import { seconds } from "./parts.js";
import { keyed } from "./patch.js";

const MOST_ROWS = 12;
const OVERLAP = 0.002; // times are rounded to milliseconds
const colours = new Map();
const placed = new Map(); // by queue, each lease's row

/** A caller keeps its colour for as long as the page is open. */
function colour(caller) {
  if (!colours.has(caller)) colours.set(caller, `series-${colours.size % 8}`);
  return colours.get(caller);
}

export const dot = (caller) => el("i", { class: `dot ${colour(caller)}` });

/** Slots have no numbers, so a lease takes the row that it had, else its session's last, else the first free one. */
function arrange(queue) {
  const [before, now, rows] = [placed.get(queue.name), new Map(), []];
  for (const lease of [...queue.timeline.leases].sort((a, b) => b.from_s - a.from_s)) {
    const free = (row) => (rows[row]?.at(-1)?.to_s ?? Infinity) >= lease.from_s - OVERLAP;
    const own = rows.findIndex((row, index) => lease.session && row?.at(-1).session === lease.session && free(index));
    const row = [before?.get(lease.id), own, ...rows.keys(), rows.length].find((index) => index >= 0 && free(index));
    (rows[row] ??= []).push(lease);
    now.set(lease.id, row);
  }
  placed.set(queue.name, now);
  return rows;
}

function place(node, from, to, [start, end]) {
  node.style.left = `${(100 * (start - Math.min(start, from))) / (start - end)}%`;
  node.style.width = `${(100 * (Math.min(start, from) - to)) / (start - end)}%`;
  return node;
}

function bar(lease, span) {
  const whole = [Math.min(span, lease.from_s), lease.to_s];
  const calls = lease.calls.filter(([, to]) => to < span).map(([from, to]) => place(el("i", {}), from, to, whole));
  const name = lease.session ?? lease.caller;
  const title = `${name}\n${lease.caller}: ${plural(lease.calls.length, "call")} in ${seconds(lease.from_s - lease.to_s)}`;
  const node = el("div", { class: `lease ${colour(lease.caller)}`, title }, calls, el("span", {}, name));
  return keyed(lease.id, place(node, lease.from_s, lease.to_s, [span, 0]));
}

export function timeline(queue, wanted) {
  const span = Math.min(wanted, Math.max(0.1, queue.timeline.known_s));
  const rows = Array.from(arrange(queue), (row) => (row ?? []).filter((lease) => lease.to_s < span));
  const used = Math.max(rows.findLastIndex((row) => row.length) + 1, 1);
  const shown = Math.min(MOST_ROWS, Math.max(used, queue.slots <= 4 ? queue.slots : 0));
  const tracks = Array.from({ length: shown }, (_, index) =>
    el("div", { class: "track" }, (rows[index] ?? []).map((lease) => bar(lease, span))),
  );
  const callers = [...new Set(rows.flat().map((lease) => lease.caller))].sort();
  const legend = callers.slice(0, 8).map((caller) => el("li", { title: caller }, el("i", { class: colour(caller) }), caller));
  return el(
    "figure",
    { class: `timeline${shown > 3 ? " dense" : ""}`, "aria-label": `Sessions on the slots of ${queue.name}` },
    tracks,
    el("figcaption", {}, note(`${seconds(span)} ago`), el("ul", { class: "legend" }, legend), note("now")),
    used > shown && note(`The first ${shown} of ${used} slots that were in use.`),
  );
}
