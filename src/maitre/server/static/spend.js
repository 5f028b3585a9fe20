// Spend on its three axes, budgets and plans.

import { meter, stackedBars } from "./charts.js";
import { badge, card, el, empty, note, segments, stat, table } from "./dom.js";
import { count, moment, period, plural, shortCount, shortUsd, usd } from "./format.js";
import { code, percent, toneOf, unread } from "./parts.js";
import { kept, keyed } from "./patch.js";

const AXES = { real_usd: "Real", subscription_value_usd: "Subscription value", savings_usd: "Savings" };
const TONES = { ok: "good", healthy: "good", warning: "warn", shed: "warn" };
const DAY = 86_400_000;
let axis = "real_usd";

export function spend({ money, plans, at }) {
  if (unread(money)) return unread(money);
  const { month, today, budgets } = money;
  const axes = segments("Axis", AXES, axis, (value) => ((axis = value), dispatchEvent(new Event("redraw"))));
  const noBudget = ["No budget, so nothing caps spend. Set one with ", code("maitre budget set"), "."];
  const dearestFirst = [...month.rows].sort((a, b) => b.real_usd - a.real_usd);
  return [
    el("div", { class: "columns" }, totals(month, today)),
    card("Budgets", table(BUDGETS, budgets, noBudget)),
    keyed("days", card(["The last 30 days", axes], chart(money.days, at))),
    plans.length > 0 && card("Plans", table(PLANS, plans)),
    month.rows.length > 0 &&
      card("By caller, this month", table(CALLERS, dearestFirst), !month.complete && note("The dearest. ", code("maitre spend"), " lists all.")),
  ];
}

const totals = (month, today) => [
  stat(
    "Real dollars this month",
    usd(month.real_usd),
    `${usd(today.real_usd)} today, ${usd(month.held_usd)} held now`,
    `${usd(month.metered_usd)} metered, ${usd(month.plan_fees_usd)} in plan fees`,
    month.unpriced > 0 && `Not counting ${plural(month.unpriced, "call")} with no known price`,
  ),
  stat("Subscription value", usd(month.subscription_value_usd), `${usd(today.subscription_value_usd)} today`, "What plans served, at API prices"),
  stat(
    "Savings",
    usd(month.savings_usd),
    `${usd(today.savings_usd)} today`,
    "From caches, batches and repeats",
    Number(month.counterfactual_savings_usd) > 0 && `${usd(month.counterfactual_savings_usd)} counterfactual, by routing`,
  ),
];

function chart(rows, at) {
  const days = Array.from({ length: 30 }, (_, index) => new Date(Date.parse(at) - (29 - index) * DAY).toISOString().slice(0, 10));
  const values = days.map((day) => rows.find((row) => row.day === day)?.[axis] ?? 0);
  if (!values.some(Number)) return empty("Nothing on this axis. Self-hosted models cost nothing unless they are priced.");
  const series = [{ name: `${AXES[axis]}, by UTC day`, values }];
  const bars = stackedBars({ title: AXES[axis], labels: days.map(period), series, format: usd, tick: shortUsd });
  return kept([axis, days[0], values.map(usd)], bars);
}

function scope(budget) {
  const patterns = ["caller", "project", "provider", "model"].filter((name) => budget[name] !== "*");
  const covers = patterns.map((name) => `${name} ${budget[name]}`).join(", ") || "all calls";
  return budget.each ? `${covers}, each${budget.callers[0] ? `; most: ${budget.callers[0].caller}` : ""}` : covers;
}

const used = (share) => meter(share, toneOf(share));
const state = (name) => badge(name, TONES[name] ?? "bad");

const BUDGETS = [
  ["Budget", (budget) => [budget.name, note(scope(budget))]],
  ["State", (budget) => [state(budget.state), budget.mode === "advisory" && badge("advisory")]],
  ["Used", (budget) => used(Number(budget.usd) ? budget.spent_usd / budget.usd : 1)],
  ["Spent", (budget) => usd(budget.spent_usd), "number"],
  ["Held", (budget) => usd(budget.held_usd), "number"],
  ["Cap", (budget) => `${usd(budget.usd)} ${budget.per === "total" ? "in all" : `a ${budget.per}`}`, "number"],
];

const PLANS = [
  ["Provider", (plan) => plan.provider],
  ["State", (plan) => state(plan.state)],
  ["Quota", (plan) => (plan.used == null ? "not reported" : [used(plan.used), note(`${percent(plan.used)} used`)])],
  ["Resets", (plan) => (plan.resets ? moment(plan.resets) : "–")],
  ["Fee", (plan) => `${usd(plan.fee_usd)} a month`, "number"],
];

const CALLERS = [
  ["Caller", (row) => row.caller],
  ...Object.entries(AXES).map(([field, title]) => [title, (row) => usd(row[field]), "number"]),
  ["Calls", (row) => count(row.calls), "number"],
  ["Tokens in", (row) => shortCount(row.input_tokens), "number"],
  ["Tokens out", (row) => shortCount(row.output_tokens), "number"],
];
