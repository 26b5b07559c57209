// Elements, and line charts made of them.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {{time: number, rate: number, errors: ?number, p95: ?number}} Point */
/** @typedef {{label: string, colour: string, points: Point[]}} Line */
/** @typedef {{title: string, key: "rate" | "errors" | "p95", unit: string}} Measure */

/**
 * The only way in which the page makes HTML, and a string is always appended as text.
 * @param {string} tag with its classes, as in `span.pill.failed`
 * @param {...(Child | Child[])} children
 * @returns {HTMLElement}
 */
export function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  made.classList.add(...classes.filter(Boolean));
  made.append(.../** @type {(Node | string)[]} */ (children.flat().filter(Boolean)));
  return made;
}

/**
 * @template {HTMLElement | SVGElement} T
 * @param {T} node
 * @param {string} colour
 * @returns {T}
 */
export function coloured(node, colour) {
  node.style.setProperty("--series", colour);
  return node;
}

/** @type {(colour: string) => HTMLElement} */
export const swatch = (colour) => coloured(element("span.swatch"), colour);

/** @type {(tag: string, attributes: Record<string, string>) => SVGElement} */
function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  return made;
}

const NUMBER = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** The least of 1, 2, 5, 10, 20 and so on that holds `value`. @type {(value: number) => number} */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * ([1, 2, 5].find((factor) => factor * power >= value) ?? 10);
}

/**
 * @param {Measure} measure
 * @param {Line[]} lines
 * @param {number} now
 * @param {number} span the milliseconds shown
 * @returns {HTMLElement}
 */
export function chart({ title, key, unit }, lines, now, span) {
  const top = ceiling(Math.max(...lines.flatMap((line) => line.points.map((point) => point[key] ?? 0))));
  const plot = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title });
  plot.append(shape("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }));
  const latest = element("div.latest");
  for (const { label, colour, points } of lines) {
    // A stretch with no requests has no error rate or latency, and breaks the line.
    const moves = points.map((point, index) => {
      const value = point[key];
      if (value === null) return "";
      const place = `${100 - (100 * (now - point.time)) / span} ${100 - (100 * value) / top}`;
      return points[index - 1]?.[key] == null ? `M${place}h0` : `L${place}`;
    });
    plot.append(coloured(shape("path", { class: "line", d: moves.join("") }), colour));
    const last = points.at(-1);
    const value = last && now - last.time < 20_000 ? last[key] : null;
    latest.append(element("span", swatch(colour), element("span.faint", `${label} `), value === null ? "–" : NUMBER.format(value) + unit));
  }
  const scale = element("div.scale", element("span", NUMBER.format(top)), element("span", "0"));
  const ago = span < 60_000 ? `${span / 1000} s ago` : `${span / 60_000} min ago`;
  const times = element("div.times", element("span", ago), element("span", "now"));
  return element("figure", element("figcaption", title), latest, element("div.plot", scale, plot, times));
}
