// Draws a line chart as SVG.

import { element, swatch, withColour } from "./dom.js";

/** @import { Point } from "./types.js" */
/** @typedef {{label: string, colour: string, points: Point[]}} Line */
/** @typedef {{title: string, key: "rate" | "errors" | "p95", unit: string}} Metric */

const NUMBER_FORMAT = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
});
/** The legend shows a line's last value only if it is more recent than this. */
const MAX_LEGEND_AGE_MS = 20_000;

/**
 * A chart of one metric, with a legend that has each line's latest value.
 * @param {Metric} metric
 * @param {Line[]} lines
 * @param {number} now
 * @param {number} span How many milliseconds the chart covers.
 * @returns {HTMLElement}
 */
export function chart({ title, key, unit }, lines, now, span) {
  const values = lines.flatMap((line) => line.points.map((point) => point[key] ?? 0));
  const top = axisMaximum(Math.max(...values));
  const plot = svgElement("svg", {
    viewBox: "0 0 100 100",
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": title,
  });
  plot.append(svgElement("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }));

  const legend = element("div.latest");
  for (const { label, colour, points } of lines) {
    // A period with no requests has no error rate or latency, and leaves a gap in the line. After a
    // gap, `h0` draws a dot, so that a lone point is visible.
    const commands = points.map((point, index) => {
      const value = point[key];
      if (value === null) return "";
      const position = `${100 - (100 * (now - point.time)) / span} ${100 - (100 * value) / top}`;
      const followsGap = points[index - 1]?.[key] == null;
      return followsGap ? `M${position}h0` : `L${position}`;
    });
    plot.append(withColour(svgElement("path", { class: "line", d: commands.join("") }), colour));

    const last = points.at(-1);
    const value = last && now - last.time < MAX_LEGEND_AGE_MS ? last[key] : null;
    const text = value === null ? "–" : NUMBER_FORMAT.format(value) + unit;
    legend.append(element("span", swatch(colour), element("span.faint", `${label} `), text));
  }

  const valueAxis = element(
    "div.scale",
    element("span", NUMBER_FORMAT.format(top)),
    element("span", "0"),
  );
  const ago = span < 60_000 ? `${span / 1000} s ago` : `${span / 60_000} min ago`;
  const timeAxis = element("div.times", element("span", ago), element("span", "now"));
  return element(
    "figure",
    element("figcaption", title),
    legend,
    element("div.plot", valueAxis, plot, timeAxis),
  );
}

/**
 * The smallest of 1, 2, 5, 10, 20, 50 and so on that is at least `value`.
 * @param {number} value
 * @returns {number}
 */
function axisMaximum(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * ([1, 2, 5].find((factor) => factor * power >= value) ?? 10);
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @returns {SVGElement}
 */
function svgElement(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}
