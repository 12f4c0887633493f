// One job's page: its status, charts, steps and logs.

import { buttons } from "./actions.js";
import { get, jobPath, poll } from "./api.js";
import { curves } from "./curves.js";
import { h, heading, notice, redraw, section } from "./dom.js";
import { age, count, duration, now, number, seconds } from "./format.js";
import { logViewer } from "./log.js";
import { phase, progress, secondsLeft, tone } from "./status.js";
import { timeline } from "./timeline.js";

const ROUTINE = [null, "StepStarting", "StepRunning", "AllJobsCompleted"];

function facts(job) {
  const last = (name) => job.history.series.find((series) => series.name === name)?.points.at(-1);
  const latest = (name) => {
    const value = last(name)?.[1] ?? job.metrics[name];
    return value != null && number(value);
  };
  const { step, steps } = job.metrics;
  const whole = (text) => (Number.isInteger(Number(text)) ? count(Number(text)) : text);
  const entries = [
    ["Progress", progress(job)],
    ["Step", step && `${whole(step)}${steps ? ` of ${whole(steps)}` : ""}`],
    ["Loss", latest("loss")],
    ["Reward", latest("reward")],
    ["Tokens/s", latest("tokens_per_second")],
    ["Time left", secondsLeft(job) && duration(job.secondsLeft)],
    ["Elapsed", duration((job.ended ? seconds(job.ended) : now()) - seconds(job.created))],
    ["Restarts", count(job.restarts)],
    ["Lost steps", job.lostSteps && count(job.lostSteps)],
    ["Goodput", job.goodput != null && `${Math.round(job.goodput * 100)}%`],
  ];
  return entries.map(([name, value]) => value && h("div", {}, h("dt", {}, name), h("dd", {}, value)));
}

function diagnosis(job) {
  const banner = (kind, title, text) => h("div", { class: `diagnosis ${kind}` }, h("strong", {}, title), h("p", {}, text));
  const isTelling = job.message && (job.deleted || !ROUTINE.includes(job.reason));
  return [
    job.warning && banner("wary", "The model got worse", job.warning),
    isTelling && banner(tone(job), job.phase === "Failed" ? "Why it failed" : job.phase, job.message),
  ];
}

function results(job) {
  const entry = ({ label, value, note }) => [
    h("dt", {}, label),
    h("dd", {}, value && h("code", {}, value), note && h("p", { class: value ? "quiet" : null }, note)),
  ];
  return job.results.length > 0 && section("Results", h("dl", { class: "card results" }, job.results.map(entry)));
}

function evaluation(job) {
  if (!job.history.evaluation) return null;
  const { scores, answers } = job.history.evaluation;
  const row = ([name, ...cells]) => h("tr", {}, h("th", { scope: "row" }, name), cells.map((cell) => h("td", {}, cell)));
  const answer = ({ prompt, expected, base, tuned }) =>
    h("tbody", {}, row([prompt, base ?? "-", tuned]), h("tr", { class: "quiet" }, h("td", {}), h("td", { colspan: 2 }, `Expected: ${expected}`)));
  const head = h("thead", {}, h("tr", {}, scores[0].map((title) => h("th", { scope: "col" }, title))));
  const table = h("table", {}, head, h("tbody", {}, scores.slice(1).map(row)), answers.map(answer));
  return section("Did it get better?", h("div", { class: "card values evaluation" }, table));
}

function samples(job) {
  if (!job.history.samples) return null;
  const { step, prompt, completions } = job.history.samples;
  const row = (title, text) => h("tr", {}, h("th", { scope: "row" }, title), h("td", {}, text));
  const rows = completions.map(({ text, reward }) => row(reward == null ? "No reward" : `Reward ${number(reward)}`, text));
  const table = h("table", {}, h("tbody", {}, row("Prompt", prompt), rows));
  return section(`Completions at step ${count(step)}`, h("div", { class: "card values samples" }, table));
}

export function jobPage(address, signal) {
  const [problem, refusal] = [notice(), notice()];
  const [badge, about, cause] = [h("span"), h("p", { class: "quiet" }), h("div", { role: "status" })];
  const [controls, figures] = [h("div", { class: "buttons" }), h("dl", { class: "card facts" })];
  const [steps, settings] = [h("div", { class: "card timeline" }), h("ul", { class: "settings" })];
  const [charts, log, outcome] = [curves(signal), logViewer(address, signal), h("div")];
  const offered = buttons(refusal, signal);
  // A deleted job has only its volume left.
  const run = [
    figures,
    h("div", {}, section("Curves", charts.element), section("Steps", steps), section("Log", log.element)),
  ];
  const body = h("div", { hidden: true }, cause, run[0], settings, outcome, run[1]);
  let uid = "";

  function showGone() {
    body.hidden = true;
    for (const part of [badge, about, controls]) redraw(part);
    log.stop();
  }

  poll(signal, 1, problem, async () => {
    const answer = await get(`jobs/${jobPath(address)}?uid=${uid}`, signal).catch((error) => {
      if (error.status !== 404) throw error;
      showGone();
      throw uid ? new Error("This job has been deleted.") : error;
    });
    const job = { ...answer, place: address.place };
    uid = job.uid;
    body.hidden = false;
    for (const part of run) part.hidden = job.deleted;
    redraw(badge, phase(job));
    redraw(about, [job.runtime, job.place, `created ${age(job.created)}`, ...job.labels].join(" · "));
    redraw(controls, offered(job));
    redraw(cause, diagnosis(job));
    redraw(settings, job.settings.map((setting) => h("li", {}, setting)));
    redraw(outcome, [evaluation(job), results(job), samples(job)]);
    if (job.deleted) return log.stop();
    redraw(figures, facts(job));
    redraw(steps, timeline(job));
    charts.show(job.history);
    log.offer(job);
  });
  const name = heading(address.name.split("@")[0]);
  const title = h("div", {}, h("div", { class: "named" }, name, badge), about);
  return [h("div", { class: "title" }, title, controls), problem, refusal, body];
}
