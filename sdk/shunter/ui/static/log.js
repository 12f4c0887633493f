// One log at a time, as it grows: a pod's, or a rank's with every attempt.

import { get, jobPath, poll } from "./api.js";
import { field, h, notice, option, redraw, remembered } from "./dom.js";
import { plural } from "./format.js";

const MOST_RANKS = 1024;
const SETTLE_MS = 400;

/** Returns the pod that failed the job, or else the first of the step that started last. */
function defaultPod(job) {
  const newestFirst = job.pods.toSorted((a, b) => a.label.localeCompare(b.label) || b.attempt - a.attempt);
  const step = (job.pods.findLast((pod) => pod.step === "node") ?? job.pods.at(-1))?.step;
  return newestFirst.find((pod) => pod.name === job.failedPod) ?? newestFirst.find((pod) => pod.step === step);
}

export function logViewer(address, signal) {
  const [problem, note] = [notice(), h("p", { class: "quiet" })];
  const choice = h("select", { onchange });
  const key = `log ${jobPath(address)}`;
  const search = remembered(`${key} search`, h("input", { type: "search", placeholder: "Any text", oninput: draw }));
  const text = h("pre", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Log lines" });
  let [picked, shown, lines, dropped, leaving] = [sessionStorage.getItem(key), null, [], 0, new AbortController()];

  /** Waits before reading, as arrow keys step through the ranks and each would start a helper pod. */
  function onchange() {
    const own = (picked = shown = choice.value);
    sessionStorage.setItem(key, own);
    setTimeout(() => shown === own && follow(own), SETTLE_MS);
  }

  const wanted = (some) => {
    const word = search.value.toLowerCase();
    return some.filter((line) => line.toLowerCase().includes(word)).map((line) => `${line}\n`).join("");
  };

  function draw() {
    text.textContent = wanted(lines);
    text.scrollTop = text.scrollHeight;
  }

  function add(answer) {
    const isAtEnd = text.scrollHeight - text.scrollTop - text.clientHeight < 30;
    // Appending keeps a selection. An occasional redraw keeps the page small.
    const isFresh = answer.fresh || lines.length > 20_000;
    lines = answer.fresh ? answer.lines : [...lines.slice(isFresh ? -5000 : 0), ...answer.lines];
    if (isFresh) draw();
    else if (answer.lines.length) text.append(wanted(answer.lines));
    if (isAtEnd) text.scrollTop = text.scrollHeight;
    if (answer.fresh) dropped = answer.dropped;
    redraw(note, lines.length ? "" : "Nothing has been read yet. ",
      dropped ? `shunter logs has ${plural(dropped, "earlier line")}.` : "");
    if (answer.problem) throw new Error(answer.problem);
  }

  function follow(name) {
    leaving.abort();
    leaving = new AbortController();
    [shown, lines] = [name, []];
    draw();
    const own = AbortSignal.any([signal, leaving.signal]);
    let cursor = "";
    poll(own, 1, problem, async () => {
      const answer = await get(`jobs/${jobPath(address, "logs", name)}?after=${cursor}`, own);
      cursor = answer.cursor;
      add(answer);
    });
  }

  function offer(job) {
    const runs = Map.groupBy(job.pods, (pod) => pod.label);
    const name = (pod) => {
      const attempt = runs.get(pod.label).length > 1 || pod.attempt ? `, attempt ${pod.attempt + 1}` : "";
      return `${pod.label}${attempt}${pod.failed ? " (failed)" : ""}`;
    };
    const ranks = Array.from({ length: Math.min(job.ranks, MOST_RANKS) }, (_, rank) => rank);
    const group = (label, options) => options.length > 0 && h("optgroup", { label }, options);
    redraw(choice,
      group("Pods", job.pods.map((pod) => option(pod.name, name(pod)))),
      group("Ranks", ranks.map((rank) => option(`rank-${rank}`, `rank ${rank}, every attempt`))));
    const next = [...choice.options].some((o) => o.value === picked) ? picked : defaultPod(job)?.name;
    if (next && next !== shown) follow(next);
    if (!shown) redraw(note, "This job has no pods now.");
    if (choice.value !== shown) choice.value = shown;
  }

  function stop() {
    leaving.abort();
    shown = null;
  }

  const toolbar = h("div", { class: "toolbar" }, field("Log of", choice), field("Only lines with", search));
  return { offer, stop, element: h("div", { class: "card log" }, toolbar, problem, text, note) };
}
