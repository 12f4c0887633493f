// Builds elements. A string only ever becomes a text node, never markup.

// `count && element` gives 0 when there are none, so a zero that is meant must be given as text.
const present = (children) => children.flat(Infinity).filter(Boolean);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value); // the CSP bars the attribute
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

export const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const put = (parent, ...children) => parent.replaceChildren(...present(children));

/** Like `put`, but leaves an unchanged part alone, and keeps the focus on the same `data-key`. */
export function redraw(parent, ...children) {
  const fresh = parent.cloneNode();
  put(fresh, children);
  if (fresh.isEqualNode(parent)) return;
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  put(parent, [...fresh.childNodes]);
  if (!focused) return;
  const keyed = [...parent.querySelectorAll("[data-key]")];
  keyed.find((element) => element.dataset.key === focused)?.focus({ preventScroll: true });
}

/** Gives a control back the value that it had in this tab, so that a reload keeps it. */
export function remembered(key, control) {
  const property = control.type === "checkbox" ? "checked" : "value";
  const stored = JSON.parse(sessionStorage.getItem(key));
  if (stored !== null) control[property] = stored;
  if (control.selectedIndex === -1) control.selectedIndex = 0;
  control.addEventListener("input", () => sessionStorage.setItem(key, JSON.stringify(control[property])));
  return control;
}

export const notice = () => h("p", { class: "notice", role: "alert" });

export const section = (title, ...children) =>
  h("section", { "aria-label": title }, h("h2", {}, title), children);

export const field = (label, control) => h("label", { class: "field" }, label, control);

export const option = (value, text = value) => h("option", { value }, text);

export const heading = (text) => h("h1", { tabindex: -1 }, text);

export function table(titles, body) {
  const head = h("tr", {}, titles.map((title) => h("th", { scope: "col" }, title)));
  return h("table", {}, h("thead", {}, head), body);
}
