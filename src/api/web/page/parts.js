// What the page shows, as functions from the controller's state to elements.

import { chart, coloured, element, swatch } from "./chart.js";

/** @typedef {{id: string, version: string}} Named */
/** @typedef {Named & {points: import("./chart.js").Point[]}} Line */
/** @typedef {{id: string, version: string, role: string, weight: number, image: ?string, replicas: number,
 *   ready: number, instances: {id: string, state: string}[]}} Revision */
/** @typedef {{step: number, steps: number, state: string, verdict: ?string, message: string}} Rollout */
/** @typedef {{name: string, phase: string, message: string, traffic: Record<string, number>, pinned: ?string,
 *   rollout: ?Rollout, revisions: Revision[]}} Service */
/** @typedef {{source: string, line?: number, message: string, excerpt?: string, hint?: string}} Problem */
/** @typedef {{source: string, message: string, rejected: boolean, problem?: Problem}} Trouble */
/** @typedef {{name: string, phase: string, message: string, listen?: string}} GatewayOrPipeline */
/** @typedef {{converged: boolean, message: string, errors: Trouble[], envoy: {version: ?string},
 *   services: Service[], gateways: GatewayOrPipeline[], pipelines: GatewayOrPipeline[], drained: boolean,
 *   fleet?: {node: string}}} Status */
/** @typedef {{release: ?number, phase: string, message: string, drained: boolean,
 *   traffic: Record<string, Record<string, number>>}} Report */
/** @typedef {{message: string, hosts?: Record<string, {silent: boolean, report: Report}>}} Fleet */
/** @typedef {{weight: number, hold: ?string, approve: boolean}} Step */
/** @typedef {{time: string, service: ?string, kind: string, message: string}} Event */
/** @typedef {{host: string, version: string, now: number, history: number, status: Status,
 *   steps: Record<string, Step[]>, lines: Record<string, Line[]>, events: Event[]}} State */
/** @typedef {(revision: Named) => {label: string, colour: string}} Look */

/** In order of concern. */
export const PHASES = ["converged", "progressing", "waiting", "degraded", "failed"];
const COLOURS = 6;
const MOST_INSTANCES = 8;
const MOST_HOSTS = 20;
const MOST_OBJECTS = 6;
const MOST_SHARES = 3;
/** @type {import("./chart.js").Measure[]} */
const MEASURES = [
  { title: "Requests a second", key: "rate", unit: "" },
  { title: "Errors", key: "errors", unit: "%" },
  { title: "Latency, p95", key: "p95", unit: " ms" },
];
/** The kinds of event that stand out, by the phase whose colour they take. */
const EVENT_TONES = Object.entries({
  failed: ["failed", "rolloutFailed", "crashed", "rejected", "trouble", "damaged"],
  waiting: ["degraded", "approvalAwaited", "rolledBack"],
  converged: ["released", "rolloutPassed", "stepPassed"],
});
/** For each service, the colour that each of its revisions was given. @type {Map<string, Map<string, number>>} */
const palettes = new Map();

/** A name such as `constructor` must not find what every object inherits.
 * @type {<T>(record: Record<string, T>, name: string) => T | undefined} */
const own = (record, name) => (Object.hasOwn(record, name) ? record[name] : undefined);
/** @type {(word: string) => string} */
const spaced = (word) => word.replace(/[A-Z]/g, (letter) => ` ${letter.toLowerCase()}`);
/** @type {(word: string, text?: string) => HTMLElement} */
const pill = (word, text = spaced(word)) => element(`span.pill.${word}`, text);

/** A message, with what it quotes set as code. @type {(message: string) => (HTMLElement | string)[]} */
const prose = (message) => message.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? element("code", part) : part));

/** A revision keeps its colour for as long as it is shown, and goes by its version unless another shares that.
 * @type {(service: string, shown: Named[]) => Look} */
function looks(service, shown) {
  const palette = new Map([...(palettes.get(service) ?? [])].filter(([id]) => shown.some((other) => other.id === id)));
  for (const { id } of shown.filter(({ id }) => !palette.has(id))) {
    const free = [...Array(COLOURS).keys()].find((colour) => ![...palette.values()].includes(colour));
    if (!palette.has(id)) palette.set(id, free ?? palette.size % COLOURS);
  }
  palettes.set(service, palette);
  return ({ id, version }) => ({
    label: shown.some((other) => other.id !== id && other.version === version) ? id : version,
    colour: `var(--series-${palette.get(id)})`,
  });
}

/** @type {(headings: string[], rows: import("./chart.js").Child[][][]) => HTMLElement} */
function table(headings, rows) {
  const head = element("thead", element("tr", headings.map((heading) => element("th", heading))));
  return element("table", head, element("tbody", rows.map((row) => element("tr", row.map((cell) => element("td", cell))))));
}

/** @type {(status: Status) => string} */
export function hostPhase({ converged, errors, services, gateways, pipelines }) {
  const worst = [...services, ...gateways, ...pipelines].reduce((worst, { phase }) => Math.max(worst, PHASES.indexOf(phase)), 0);
  return PHASES[Math.max(worst, errors.length ? PHASES.indexOf("degraded") : converged ? 0 : 1)];
}

/** @type {(state: State) => HTMLElement[]} */
export function summary({ host, version, status }) {
  const count = `${status.services.length} service${status.services.length === 1 ? "" : "s"}`;
  const facts = [count, status.envoy.version && `Envoy ${status.envoy.version}`, `cutover ${version}`, status.message];
  const pills = [pill(hostPhase(status)), ...(status.drained ? [pill("waiting", "drained")] : [])];
  return [element("b", status.fleet?.node ?? host), ...pills, element("span.faint", facts.filter(Boolean).join(" · "))];
}

/** @type {(trouble: Trouble) => HTMLElement} */
export function trouble({ source, message, problem }) {
  if (!problem) return element("div.notice.failed", element("b", source), element("p.message", prose(message)));
  return element(
    "div.notice.failed",
    element("b", `Rejected: ${problem.source}${problem.line ? `, line ${problem.line}` : ""}`),
    element("p", prose(problem.message)),
    problem.excerpt && element("pre", problem.excerpt),
    element("p.faint", prose(problem.hint ? `Hint: ${problem.hint} · ` : ""), "The last good content stays in force."),
  );
}

/** @type {(fleet: Fleet) => HTMLElement} */
export function fleet({ message, hosts }) {
  const members = Object.entries(hosts ?? {}).map(([name, member]) => ({ name, ...member }));
  const concern = (/** @type {typeof members[0]} */ { silent, report }) => (silent ? PHASES.length : PHASES.indexOf(report.phase));
  const rows = members.sort((a, b) => concern(b) - concern(a)).slice(0, MOST_HOSTS).map(({ name, silent, report }) => {
    const shares = Object.entries(report.traffic).map(
      ([service, traffic]) => `${service}: ${Object.entries(traffic).map(([version, share]) => `${share}% ${version}`).join(", ")}`,
    );
    return [
      [element("b", name)],
      [silent ? pill("failed", "silent") : pill(report.phase), report.drained && pill("waiting", "drained")],
      [report.release === null ? "no release" : `release ${report.release}`],
      [shares.slice(0, MOST_SHARES).join("; "), shares.length > MOST_SHARES && "; …"],
      silent ? [] : prose(report.message),
    ];
  });
  const rest = members.length - rows.length;
  return element(
    "section.card",
    element("div.heading", element("h2", "Fleet"), !hosts && pill("failed", "unknown"), element("span.faint", message)),
    rows.length > 0 && table(["Host", "Phase", "Running", "Traffic", ""], rows),
    rest > 0 && element("p.faint", prose(`And ${rest} more, which \`cutover fleet status\` shows.`)),
  );
}

/** Each with a name that says which it is, and the worst first. @type {(status: Status) => GatewayOrPipeline[]} */
export function objects({ gateways, pipelines }) {
  const named = Object.entries({ gateway: gateways, pipeline: pipelines }).flatMap(([kind, all]) =>
    all.map((one) => ({ ...one, name: `${kind}/${one.name}` })),
  );
  return named.sort((a, b) => PHASES.indexOf(b.phase) - PHASES.indexOf(a.phase));
}

/** @type {(objects: GatewayOrPipeline[]) => HTMLElement} */
export function objectList(objects) {
  const rows = objects
    .slice(0, MOST_OBJECTS)
    .map(({ name, phase, listen, message }) => [[element("b", name)], [pill(phase)], [listen && element("code", listen)], prose(message)]);
  const rest = objects.length - rows.length;
  return element(
    "section.card",
    element("h2", "Gateways and pipelines"),
    table(["Name", "Phase", "Address", ""], rows),
    rest > 0 && element("p.faint", `And ${rest} more, which the filter finds.`),
  );
}

/** @type {(event: Event) => HTMLElement} */
export function event({ time, service, kind, message }) {
  const at = new Date(time);
  const isToday = at.toDateString() === new Date().toDateString();
  const when = element("time", isToday ? at.toLocaleTimeString() : at.toLocaleString());
  when.title = time;
  const heading = element("div", when, " · ", element("b", service ?? "host"), ` · ${spaced(kind)}`);
  const [tone] = EVENT_TONES.find(([, kinds]) => kinds.includes(kind)) ?? [""];
  return element(`li.${tone}`, heading, prose(message));
}

/** @type {(service: Service, state: State) => HTMLElement} */
export function service(service, state) {
  const lines = own(state.lines, service.name) ?? [];
  const look = looks(service.name, [...service.revisions, ...lines]);
  const heading = element(
    "div.heading",
    element("h2", service.name),
    pill(service.phase),
    service.pinned && pill("waiting", "pinned"),
    service.message && element("p.message", prose(service.message)),
  );
  return element(
    "section.card",
    heading,
    split(service.revisions, look),
    element("div.rollout", service.rollout && rollout(service, service.rollout, own(state.steps, service.name) ?? [])),
    charts(lines.map((line) => ({ ...look(line), points: line.points })), state),
    service.revisions.length > 0 && revisions(service.revisions, look),
  );
}

/** @type {(revisions: Revision[], look: Look) => HTMLElement} */
function split(revisions, look) {
  const shares = revisions.filter(({ weight }) => weight > 0).map((revision) => {
    const { label, colour } = look(revision);
    const share = coloured(element("span", `${revision.weight}% ${label}`), colour);
    share.style.flexGrow = String(revision.weight);
    share.title = `${revision.weight}% ${revision.id}`;
    return share;
  });
  return element("div.split", shares);
}

/** @type {(service: Service, rollout: Rollout, steps: Step[]) => HTMLElement[]} */
function rollout(service, { step: at, state, verdict, message }, steps) {
  if (state === "failed" && service.message.includes(message)) return [];
  const items = steps.map(({ weight, hold, approve }, index) => {
    const standing = index + 1 < at ? "done" : index + 1 === at ? "current" : "";
    const notes = standing === "current" ? [spaced(state)] : [hold && `hold ${hold}`, approve && "approval"];
    return element(`li.${standing}`, element("b", `${weight}%`), element("span.faint", notes.filter(Boolean).join(", ")));
  });
  const analysis = verdict ? [element("p.verdict", pill(verdict, `analysis: ${spaced(verdict)}`), ` ${message}`)] : [];
  return [element("ol.steps", items), ...analysis];
}

/** @type {(lines: import("./chart.js").Line[], state: State) => HTMLElement} */
function charts(lines, { now, history }) {
  const age = Math.max(...lines.map(({ points }) => now - points[0].time));
  const span = [30_000, 60_000, 120_000, 300_000].find((span) => span >= age) ?? history;
  return element("div.charts", lines.length > 0 && MEASURES.map((measure) => chart(measure, lines, now, span)));
}

/** @type {(revisions: Revision[], look: Look) => HTMLElement} */
function revisions(revisions, look) {
  const rows = revisions.map(({ id, version, role, weight, image, ready, replicas, instances }) => {
    const troubledFirst = instances.toSorted((a, b) => Number(a.state === "ready") - Number(b.state === "ready"));
    const shown = troubledFirst.slice(0, MOST_INSTANCES).map(({ id, state }) => pill(state, state === "ready" ? id : `${id} ${state}`));
    const rest = instances.length - shown.length;
    return [
      [swatch(look({ id, version }).colour), element("code", id)],
      [role],
      [`${weight}%`],
      [element("code", image ?? "endpoints")],
      [`${ready}/${replicas}`],
      [...shown, rest > 0 && `and ${rest} more`],
    ];
  });
  return table(["Revision", "Role", "Traffic", "Image", "Ready", "Instances"], rows);
}
