// The organisation's caps, and the form that sets one.

import { meter } from "./charts.js";
import { badge, button, card, form, input, note, select, table } from "./dom.js";
import { usd } from "./format.js";
import { action, api, change } from "./session.js";

const SCOPES = ["project", "provider", "model"];
const PER = { day: "a day", month: "a month", total: "in all" };
const TONES = { ok: "good", warning: "warn", exhausted: "bad" };
const WHO = [["", "Everyone together"], ["*", "Each member"]];

const who = (cap) => new Map(WHO).get(cap.member ?? "") ?? cap.member;
const scope = (cap) => SCOPES.filter((name) => cap[name] !== "*").map((name) => `${name} ${cap[name]}`).join(", ");
const spent = (cap) => [
  usd(cap.spent_usd),
  cap.member === "*" && cap.members.length > 0 && ` by ${cap.members[0].member}`,
  meter(cap.state === "exhausted" ? 1 : cap.spent_usd / cap.usd, TONES[cap.state]),
];

export async function caps() {
  const [{ caps }, { tokens }] = await Promise.all([api("GET", "caps"), api("GET", "tokens")]);
  const names = [...tokens.filter((t) => t.role === "ingest").map((t) => t.member), ...caps.map((cap) => cap.member)];
  const members = [...new Set(names)].filter((name) => name && name !== "*");
  const editor = form(
    "Set cap",
    ({ name, ...cap }) => change("PUT", "caps", name, cap),
    input("Name", "name", { required: true, maxlength: 256 }),
    select("For", "member", [...WHO, ...members.map((name) => [name, name])]),
    input("Dollars", "usd", { required: true, inputmode: "decimal" }),
    select("Per", "per", [["month", "Month"], ["day", "Day"], ["total", "In all"]]),
    select("Mode", "mode", [["enforced", "Enforced"], ["advisory", "Advisory: only warn"]]),
    SCOPES.map((name) => input(`Only this ${name}`, name, { placeholder: "*" })),
  );
  function edit(cap) {
    for (const control of editor.querySelectorAll("[name]")) control.value = cap[control.name] ?? "";
    editor.elements.usd.focus();
  }
  const remove = (cap) => action("Remove", `Remove the cap "${cap.name}"?`, "DELETE", "caps", cap.name);
  const columns = [
    ["Name", (cap) => cap.name],
    ["For", (cap) => [who(cap), note(scope(cap))]],
    ["Cap", (cap) => `${usd(cap.usd)} ${PER[cap.per]}`],
    ["Spent", spent],
    ["State", (cap) => [badge(cap.state, TONES[cap.state]), cap.mode === "advisory" && badge("advisory")]],
    ["", (cap) => [button("Edit", () => edit(cap), "quiet"), remove(cap)], "number"],
  ];
  const limits = note(
    "A cap counts metered dollars, in UTC periods, and reaches each gateway at its next sync. ",
    "Between syncs, each gateway can spend all that is left of a cap that it shares. A name in use is replaced.",
  );
  return [
    card("Caps", table(columns, caps, "No caps. Each gateway follows only its own budgets.")),
    card("Set a cap", editor, limits),
  ];
}
