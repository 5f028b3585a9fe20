// The page's frame: following the gateway, asking for a key, and the view that the address names.

import { badge, button, card, el, form, input, note } from "./dom.js";
import { key, snapshots } from "./gateway.js";
import { jobs } from "./jobs.js";
import { live } from "./live.js";
import { kept, keyed, patch } from "./patch.js";
import { spend } from "./spend.js";

const VIEWS = { live, spend, jobs };
const AGAIN_AFTER = 1000;
const [main, nav, tools] = ["main", "nav", ".top .tools"].map((selector) => document.querySelector(selector));
let snapshot, trouble, locked, stream, retry;

async function follow() {
  clearTimeout(retry);
  stream?.abort();
  const own = (stream = new AbortController());
  if (document.hidden) return; // a browser has few connections for one host, and the gateway few viewers
  let failure;
  try {
    for await (snapshot of snapshots(own)) {
      trouble = locked = null;
      dispatchEvent(new Event("redraw")); // so that a fault in a view is reported as one
    }
  } catch (error) {
    failure = error;
  }
  if (stream !== own) return;
  if (failure?.status === 401) {
    [locked, snapshot] = [{ refused: Boolean(key.get()) }, null];
    key.set(null);
  } else {
    trouble = failure?.status ? failure.message : "The gateway does not answer. Trying again…";
    retry = setTimeout(follow, AGAIN_AFTER);
  }
  draw();
}

function useKey(text) {
  if (text && !/^[ -~]+$/.test(text)) throw new Error("That has characters that no key has.");
  key.set(text);
  snapshot = null;
  follow();
}

function signIn() {
  const fields = form("Sign in", (given) => useKey(given.key), input("Key", "key", { type: "password", required: true }));
  const refused = locked.refused && el("p", { class: "problem", role: "alert" }, "The gateway does not accept that key.");
  const hint = note("Its operator makes one with ", el("code", {}, "maitre keys add CALLER"), ". An admin's shows all calls.");
  const box = card("This gateway needs a key", refused, kept("key", fields), hint);
  box.classList.add("narrow");
  return box;
}

function draw() {
  const asked = location.hash.slice(1);
  const name = Object.hasOwn(VIEWS, asked) ? asked : "live";
  const questions = snapshot?.jobs?.counts?.needs_input;
  const link = (view) =>
    el(
      "a",
      { href: `#${view}`, "aria-current": view === name && "page" },
      view[0].toUpperCase() + view.slice(1),
      view === "jobs" && questions > 0 && badge(`${questions} to answer`, "warn"),
    );
  patch(nav, !locked && Object.keys(VIEWS).map(link));
  const state = trouble ? badge("Offline", "bad") : snapshot?.stopping ? badge("Stopping", "warn") : badge("Live", "good");
  patch(
    tools,
    snapshot?.caller && note(`Calls of ${snapshot.caller}`),
    key.get() && keyed("out", button("Sign out", () => useKey(null), "quiet")),
    !locked && (snapshot || trouble) && state,
  );
  const unused = snapshot?.config_error && `The config on disk is not in use: ${snapshot.config_error}`;
  const problems = [trouble, unused].filter(Boolean).map((text) => el("p", { class: "problem", role: "alert" }, text));
  const doubts = (snapshot?.problems ?? []).map((text) => el("p", { class: "notice warn" }, text));
  main.classList.toggle("stale", Boolean(trouble));
  patch(main, problems, doubts, locked ? signIn() : snapshot && VIEWS[name](snapshot));
}

addEventListener("hashchange", draw);
addEventListener("redraw", draw);
document.addEventListener("visibilitychange", follow);
follow();
