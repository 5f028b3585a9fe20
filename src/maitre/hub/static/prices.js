// The organisation's own prices.

import { card, el, form, input, note, table } from "./dom.js";
import { shortCount, usd } from "./format.js";
import { action, api, change } from "./session.js";

const RATES = { input: "Input", output: "Output", cache_read: "Cache read", cache_write: "Cache write" };

export const priceColumns = [
  ...Object.entries(RATES).map(([name, title]) => [title, ({ price }) => price[name] && usd(price[name]), "number"]),
  ["Context", ({ price }) => price.context_window && shortCount(price.context_window), "number"],
  ["As of", (row) => row.as_of, "number"],
];

export async function prices() {
  const { models } = await api("GET", "prices?own=true");
  const columns = [
    ["Model", (row) => row.model],
    ...priceColumns,
    ["", (row) => action("Remove", `Remove the price of "${row.model}"?`, "DELETE", "prices", row.model), "number"],
  ];
  const editor = form(
    "Set price",
    ({ model, ...price }) => change("PUT", "prices", model, price),
    input("Model", "model", { required: true, placeholder: "gpt-5*" }),
    Object.entries(RATES).map(([name, title]) => input(title, name, { inputmode: "decimal", required: !name.startsWith("cache") })),
  );
  return [
    card(["Your prices", el("a", { href: "catalog" }, "Model catalog")], table(columns, models, "None. Gateways use the catalog's.")),
    card("Set a price", editor, note("Dollars for a million tokens. It goes over the catalog, and under a gateway's own [prices].")),
  ];
}
