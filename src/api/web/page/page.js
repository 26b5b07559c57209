// Polls the controller while the page is in sight, and redraws what has changed.

import { element } from "./chart.js";
import * as parts from "./parts.js";

const POLL_MS = 2000;
const PATIENCE_MS = 10_000;
/** The filter finds the others. */
const MOST_SERVICES = 40;

const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const filter = /** @type {HTMLInputElement} */ (byId("filter"));
/** @type {parts.State | undefined} */
let state;

/**
 * Leaves alone the nodes that are already right, so that a selection or a scroll position lasts.
 * @param {Element} parent
 * @param {Element[]} wanted
 */
function patch(parent, wanted) {
  wanted.forEach((node, index) => {
    const shown = parent.children[index];
    if (!shown) parent.append(node);
    else if (shown.matches(".card") && node.matches(".card")) patch(shown, [...node.children]);
    else if (!shown.isEqualNode(node)) shown.replaceWith(node);
  });
  [...parent.children].slice(wanted.length).forEach((node) => node.remove());
}

/** @param {parts.State} state */
function draw(state) {
  const matches = (/** @type {string} */ name) => name.toLowerCase().includes(filter.value.trim().toLowerCase());
  const concern = (/** @type {parts.Service} */ service) => parts.PHASES.indexOf(service.phase);
  const services = state.status.services.filter(({ name }) => matches(name)).sort((a, b) => concern(b) - concern(a));
  const cards = services.slice(0, MOST_SERVICES).map((service) => parts.service(service, state));
  const rest = services.length - cards.length;
  if (rest) cards.push(element("p.notice.faint", `And ${rest} more, which the filter finds.`));
  if (!cards.length) cards.push(element("p.notice.faint", filter.value ? "No service matches." : "No services yet."));

  document.title = `${parts.hostPhase(state.status)} · ${state.host} · cutover`;
  patch(byId("summary"), parts.summary(state));
  patch(byId("troubles"), state.status.errors.map(parts.trouble));
  const objects = parts.objects(state.status).filter(({ name }) => matches(name));
  patch(byId("objects"), objects.length ? [parts.objectList(objects)] : []);
  patch(byId("services"), cards);
  patch(byId("events"), state.events.filter(({ service }) => matches(service ?? "")).map(parts.event));
}

/**
 * @template T
 * @param {string} name
 * @returns {Promise<T | undefined>}
 */
async function ask(name) {
  try {
    // Not from `location.href`, since a URL with a password in it cannot be fetched.
    const url = new URL(name, location.origin + location.pathname);
    const answer = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
    return answer.ok ? await answer.json() : undefined;
  } catch {
    return undefined;
  }
}

async function refresh() {
  /** @type {parts.State | undefined} */
  const fresh = await ask("state.json");
  state = fresh ?? state;
  const since = state ? ` This is how things stood at ${new Date(state.now).toLocaleTimeString()}.` : "";
  byId("offline").textContent = fresh ? "" : `The controller does not answer; Envoy does not need it to serve.${since}`;
  byId("offline").hidden = Boolean(fresh);
  document.body.classList.toggle("is-offline", !fresh);
  if (fresh) draw(fresh);
  else document.title = "no answer · cutover";
}

async function refreshFleet() {
  /** @type {parts.Fleet | undefined} */
  const fleet = state?.status.fleet && (await ask("fleet.json"));
  if (fleet) patch(byId("fleet"), [parts.fleet(fleet)]);
}

/** @param {() => Promise<void>} update */
async function repeat(update) {
  for (;;) {
    if (!document.hidden) await update().catch(console.error);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

filter.addEventListener("input", () => state && draw(state));
await refresh().catch(console.error);
repeat(refresh);
repeat(refreshFleet);
