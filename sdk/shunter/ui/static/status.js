// How a job's phase and progress look, wherever they are shown.

import { h } from "./dom.js";

const TONES = new Map([
  ["Complete", "good"], ["Failed", "bad"], ["Restarting", "wary"],
  ["Suspended", "idle"], ["Pending", "idle"], ["Deleted", "idle"],
]);

export const tone = (job) => TONES.get(job.phase) ?? "busy";

export const phase = (job) => [
  h("span", { class: `phase ${tone(job)}` }, job.phase),
  job.warning && [" ", h("span", { class: "flag wary", title: job.warning }, "Got worse")],
];

export const progress = (job) =>
  job.progress != null &&
  h("span", { class: `progress ${tone(job)}` },
    h("progress", { max: 100, value: job.progress, "aria-label": "Progress" }), `${job.progress}%`);

export const secondsLeft = (job) => (tone(job) === "busy" && job.secondsLeft) || null;
