// Invitations, and the tokens that they made.

import { badge, card, el, form, input, note, select, table } from "./dom.js";
import { moment } from "./format.js";
import { action, api, refresh } from "./session.js";

const revoke = (token) => action("Revoke", `Revoke this token of "${token.member}"?`, "DELETE", "tokens", token.id);
const columns = [
  ["Member", (token) => token.member],
  ["Token", (token) => el("code", {}, token.id)],
  ["Role", (token) => token.role],
  ["Made", (token) => moment(token.created)],
  ["", (token) => (token.revoked ? badge("revoked") : revoke(token)), "number"],
];

async function invite({ member, role }) {
  const made = await api("POST", "tokens", { member, admin: role === "admin" });
  const advice = `Send this to ${made.member} in private. It is not shown again: `;
  refresh(el("p", { class: "notice", role: "status" }, advice, el("code", {}, made.command ?? made.url)));
}

export async function members() {
  const { tokens } = await api("GET", "tokens");
  const roles = [["ingest", "Ingest"], ["admin", "Admin"]];
  const fields = form("Invite", invite, input("Name", "member", { required: true }), select("Role", "role", roles));
  return [
    card("Invite a member", fields, note("An ingest token is for a member's gateways. An admin token opens this page.")),
    card("Tokens", table(columns, tokens)),
  ];
}
