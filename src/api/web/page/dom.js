// Helpers that build and update DOM elements.

/**
 * A falsy child is left out, so `condition && element(...)` is an optional child.
 * @typedef {Node | string | false | null | undefined} Child
 */

/**
 * Creates an element. All of the page's HTML is built with this, and it always appends a string as
 * text, so nothing that the controller sends can inject markup.
 * @param {string} selector The tag and its classes, as in `span.pill.failed`.
 * @param {...(Child | Child[])} children
 * @returns {HTMLElement}
 */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  node.append(.../** @type {(Node | string)[]} */ (children.flat().filter(Boolean)));
  return node;
}

/**
 * Makes the children of `parent` equal to `desired`. It keeps the nodes that are already right, so
 * that a text selection or a scroll position survives a refresh.
 * @param {Element} parent
 * @param {Element[]} desired
 */
export function patch(parent, desired) {
  for (const [index, node] of desired.entries()) {
    const current = parent.children[index];
    if (!current) parent.append(node);
    else if (current.matches(".card") && node.matches(".card")) patch(current, [...node.children]);
    else if (!current.isEqualNode(node)) current.replaceWith(node);
  }
  for (const surplus of [...parent.children].slice(desired.length)) surplus.remove();
}

/**
 * Sets the colour that the style sheet uses for a revision's line, bar or swatch.
 * @template {HTMLElement | SVGElement} T
 * @param {T} node
 * @param {string} colour
 * @returns {T}
 */
export function withColour(node, colour) {
  node.style.setProperty("--series", colour);
  return node;
}

/**
 * A small square of a revision's colour.
 * @param {string} colour
 * @returns {HTMLElement}
 */
export function swatch(colour) {
  return withColour(element("span.swatch"), colour);
}

/**
 * Turns `awaitingApproval` into `awaiting approval`.
 * @param {string} name
 * @returns {string}
 */
export function splitCamelCase(name) {
  return name.replace(/[A-Z]/g, (letter) => ` ${letter.toLowerCase()}`);
}

/**
 * A coloured label.
 * @param {string} state A phase or another state, which is also the class that gives the colour.
 * @param {string} [text]
 * @returns {HTMLElement}
 */
export function pill(state, text = splitCamelCase(state)) {
  return element(`span.pill.${state}`, text);
}

/**
 * A message, in which the parts between backticks are shown as code.
 * @param {string} message
 * @returns {(HTMLElement | string)[]}
 */
export function formatMessage(message) {
  return message
    .split(/`([^`\n]+)`/)
    .map((part, index) => (index % 2 ? element("code", part) : part));
}

/**
 * @param {string[]} headings
 * @param {Child[][][]} rows Each row is a list of cells, and each cell a list of children.
 * @returns {HTMLElement}
 */
export function table(headings, rows) {
  const headingCells = headings.map((heading) => element("th", heading));
  const bodyRows = rows.map((row) => {
    const cells = row.map((cell) => element("td", cell));
    return element("tr", cells);
  });
  return element(
    "table",
    element("thead", element("tr", headingCells)),
    element("tbody", bodyRows),
  );
}
