// The admin's token, which lasts as long as the tab, and the requests that carry it.

import { button, request } from "./dom.js";

const KEY = "maitre-hub-token";

export const signedIn = () => sessionStorage.getItem(KEY) !== null;
export const signOut = () => sessionStorage.removeItem(KEY);

/** Takes the token, or the whole link that has it. */
export const signIn = (text) => sessionStorage.setItem(KEY, encodeURIComponent(text.split("#token=").at(-1)));

export const api = (method, path, body) =>
  request(method, `v1/${path}`, { body, headers: { authorization: `Bearer ${sessionStorage.getItem(KEY)}` } });

export const refresh = (notice) => dispatchEvent(new CustomEvent("refresh", { detail: notice }));

/** Change one named thing, and show the view again. */
export async function change(method, kind, name, body) {
  if (/^\.{0,2}$/.test(name ?? "")) throw new Error("Give it a name."); // a browser drops dots from a path
  await api(method, `${kind}/${encodeURIComponent(name)}`, body);
  refresh();
}

/** A button in a row. With a `question`, it asks first. */
export const action = (label, question, ...what) =>
  button(label, () => (!question || confirm(question)) && change(...what).catch(refresh), "quiet");
