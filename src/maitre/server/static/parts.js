// What several of the dashboard's views use.

import { meter } from "./charts.js";
import { el, empty, table } from "./dom.js";
import { duration } from "./format.js";
import { keyed } from "./patch.js";

export const code = (text) => el("code", {}, text);

export const percent = (share) => `${Math.round(100 * share)}%`;

/** Finer than `duration` where it matters: a wait is often a few seconds, or none. */
export function seconds(value) {
  if (value < 0.9995) return `${Math.round(value * 1000)} ms`;
  return value < 10 ? `${value.toFixed(1)} s` : value < 120 ? `${Math.round(value)} s` : duration(value);
}

/** A table whose rows keep their nodes as they move. */
export function rowsBy(id, columns, rows, whenEmpty) {
  const built = table(columns, rows, whenEmpty);
  built.querySelectorAll("tbody tr").forEach((row, index) => keyed(rows[index][id], row));
  return built;
}

export const gauge = (label, text, share) =>
  el("div", { class: "gauge" }, el("span", {}, label), el("b", {}, text), meter(share, toneOf(share)));

export const toneOf = (share) => (share >= 1 ? "bad" : share >= 0.8 ? "warn" : "");

/** What to show instead of a part of the snapshot that comes from a database, if anything. */
export const unread = (part) => (!part ? empty("Counting…") : part.error && el("p", { class: "problem" }, part.error));
