// Bringing a page up to date in place, so that a click, the focus, a selection and typed text outlive a snapshot.

import { el } from "./dom.js";

/** A node with a key is reused only for the same key. Whatever its listeners close over must be part of that key. */
export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

/** A node that looks after itself for as long as its key stays the same. */
export function kept(key, node) {
  node.dataset.kept = "";
  return keyed(key, node);
}

/** Like `fill`, but it changes only what differs. */
export const patch = (node, ...children) => patchChildren(node, el("div", {}, children));

const kind = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patchChildren(node, model) {
  const spare = new Map();
  for (const child of node.childNodes) {
    if (!spare.has(kind(child))) spare.set(kind(child), []);
    spare.get(kind(child)).push(child);
  }
  const wanted = [...model.childNodes].map((fresh) => {
    const old = spare.get(kind(fresh))?.shift();
    if (old) patchNode(old, fresh);
    return old ?? fresh;
  });
  for (const child of [...spare.values()].flat()) child.remove();
  let next = node.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else node.insertBefore(child, next);
  }
}

function patchNode(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
  } else if (!("kept" in node.dataset)) {
    for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of model.attributes) {
      if (name === "style") node.style.cssText = value; // the page's policy forbids setting the attribute
      else if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    }
    patchChildren(node, model);
  }
}
