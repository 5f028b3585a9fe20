// Spend over time, and the routing decisions behind it.

import { stackedBars } from "./charts.js";
import { card, el, empty, note, segments, stat, table } from "./dom.js";
import { count, period, shortCount, shortUsd, usd } from "./format.js";
import { action, api } from "./session.js";

const SPANS = { "7d": "7 days", "30d": "30 days", month: "This month", "365d": "Year", all: "All" };
const GROUPS = { member: "Member", project: "Project", model: "Model", provider: "Provider" };
const AXES = { real_usd: "Real", subscription_value_usd: "Subscription value", savings_usd: "Savings" };
const NONE = "(none)";

const amount = (title, field) => [title, (row) => usd(row[field]), "number"];
const calls = ["Calls", (row) => count(row.calls), "number"];
const cut = (report) => !report.complete && note(`The first ${count(report.rows.length)} rows. The totals count all.`);

/** A setting that is kept in the address: its value, and its buttons. */
function choice(view, query, name, label, choices, usual) {
  const value = Object.hasOwn(choices, query.get(name)) ? query.get(name) : usual;
  function choose(chosen) {
    query.set(name, chosen);
    location.hash = `${view}?${query}`;
  }
  return [value, segments(label, choices, value, choose)];
}

const fetchReport = (span, by) => api("GET", `spend?by=${by}${span === "all" ? "" : `&since=${span}`}`);

export async function spend(query) {
  const [span, spans] = choice("spend", query, "since", "Period", SPANS, "30d");
  const [by, groups] = choice("spend", query, "by", "Group by", GROUPS, "member");
  const [axis, axes] = choice("spend", query, "axis", "Axis", AXES, "real_usd");
  const [report, { plans }] = await Promise.all([fetchReport(span, by), api("GET", "plans")]);
  const columns = [
    [GROUPS[by], (row) => row[by] ?? NONE],
    ...Object.entries(AXES).map(([field, title]) => amount(title, field)),
    calls,
    ["Tokens in", (row) => shortCount(row.input_tokens), "number"],
    ["Tokens out", (row) => shortCount(row.output_tokens), "number"],
  ];
  return [
    el("div", { class: "tools apart" }, spans, groups),
    el("div", { class: "columns" }, totals(report)),
    card(["Over time", axes], chart(report, axis)),
    report.rows.length > 0 && card(`By ${by}`, table(columns, report.rows), cut(report)),
    plans.length > 0 && card("Plans", table(planColumns, plans)),
  ];
}

const totals = (report) => [
  stat(
    "Real dollars",
    usd(report.real_usd),
    `${usd(report.metered_usd)} metered, ${usd(report.plan_fees_usd)} in plan fees`,
    report.unpriced > 0 && `Not counting ${count(report.unpriced)} with no known price`,
  ),
  stat("Subscription value", usd(report.subscription_value_usd), "What plans served, at API prices"),
  stat(
    "Savings",
    usd(report.savings_usd),
    "From caches, batches and repeats",
    Number(report.counterfactual_savings_usd) !== 0 && `${usd(report.counterfactual_savings_usd)} counterfactual, by routing`,
  ),
];

function chart(report, axis) {
  const series = report.series[axis].map(({ name, values }) => ({
    name: name === null ? "Others" : name || NONE,
    rest: name === null,
    values,
  }));
  if (series.length) {
    const title = `${AXES[axis]} by ${report.by}`;
    return stackedBars({ title, labels: report.periods.map(period), series, format: usd, tick: shortUsd });
  }
  if (report.rows.length) return empty("Nothing on this axis in this period.");
  return empty("No spend in this period. It appears once a ", el("a", { href: "#members" }, "member"), " has synced.");
}

const planColumns = [
  ["Plan", (plan) => plan.name],
  ["Members", (plan) => plan.members.slice(0, 5).join(", ") + (plan.members[5] ? ` and ${plan.members.length - 5} more` : "")],
  ["Its fee counts", (plan) => (plan.each ? "For each member" : "Once")],
  ["Last charged", (plan) => period(plan.month)],
  amount("Fees", "plan_fees_usd"),
  ["", (plan) => action(plan.each ? "It is shared" : "Each has their own", null, "PUT", "plans", plan.name, { each: !plan.each }), "number"],
];

export async function decisions(query) {
  const [span, spans] = choice("decisions", query, "since", "Period", SPANS, "30d");
  const report = await fetchReport(span, "decision");
  const columns = [
    ["Asked for", (row) => row.requested_model ?? "(no model)"],
    ["Served by", (row) => [row.model ?? NONE, note(row.provider)]],
    ["Why", (row) => row.route],
    calls,
    amount("Metered", "metered_usd"),
    amount("Subscription value", "subscription_value_usd"),
    amount("Counterfactual savings", "counterfactual_savings_usd"),
  ];
  return card(["Routing decisions", spans], table(columns, report.rows, "No calls in this period."), cut(report));
}
