// The page's frame: signing in, and the view that the address names.

import { caps } from "./caps.js";
import { button, card, el, fill, form, input, note } from "./dom.js";
import { gateways } from "./gateways.js";
import { members } from "./members.js";
import { prices } from "./prices.js";
import { api, signedIn, signIn, signOut } from "./session.js";
import { decisions, spend } from "./spend.js";

const VIEWS = { spend, caps, decisions, gateways, prices, members };
const [main, nav, tools] = ["main", "nav", ".top .tools"].map((selector) => document.querySelector(selector));
const problem = (error) => el("p", { class: "problem", role: "alert" }, error.message);
let latest = 0;

function askForToken(error) {
  signOut();
  fill(nav);
  fill(tools, el("a", { href: "catalog" }, "Model catalog"));
  const submit = ({ token }) => (signIn(token ?? ""), show());
  const hint = note("Make one on the hub's machine: ", el("code", {}, "maitre hub invite NAME --admin"));
  const fields = form("Sign in", submit, input("Admin token or link", "token", { type: "password", required: true }));
  const box = card("Sign in", error && problem(error), fields, hint);
  box.classList.add("narrow");
  fill(main, box);
}

/** `notice` is an error or a node, to show above the view. */
async function show(notice) {
  if (location.hash.startsWith("#token=")) {
    signIn(location.hash);
    history.replaceState(null, "", location.pathname);
  }
  if (!signedIn()) return askForToken();
  const turn = ++latest;
  const [asked, query] = location.hash.slice(1).split("?");
  const name = Object.hasOwn(VIEWS, asked) ? asked : "spend";
  const link = (view) =>
    el("a", { href: `#${view}`, "aria-current": view === name && "page" }, view[0].toUpperCase() + view.slice(1));
  const above = notice instanceof Error ? problem(notice) : notice;
  try {
    const [policy, view] = await Promise.all([api("GET", "policy"), VIEWS[name](new URLSearchParams(query))]);
    if (turn !== latest) return;
    fill(tools, note(policy.organisation), button("Sign out", () => askForToken(), "quiet"));
    fill(main, above, view);
  } catch (error) {
    if (turn !== latest) return;
    if (error.status === 401 || error.status === 403) return askForToken(error);
    fill(main, above, problem(error));
  }
  fill(nav, Object.keys(VIEWS).map(link));
}

addEventListener("hashchange", () => show());
addEventListener("refresh", (event) => show(event.detail));
show();
