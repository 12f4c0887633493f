// A timeline of a job's steps.

import { h } from "./dom.js";
import { clock, duration, now, plural, seconds } from "./format.js";

const OUTCOMES = {
  running: ["busy", "running"], succeeded: ["good", "done"],
  failed: ["bad", "failed"], stopped: ["idle", "stopped"],
};

export function timeline(job) {
  const { spans, marks } = job.history;
  const end = (span) => span.ended ?? (job.ended ? seconds(job.ended) : now());
  const first = Math.min(...spans.map((span) => span.started));
  const length = Math.max(1, ...spans.map((span) => end(span) - first));
  const share = (time) => `${((100 * time) / length).toFixed(1)}%`;

  const bar = (span) =>
    h("span", {
      class: `bar ${OUTCOMES[span.outcome][0]}`,
      style: { left: share(span.started - first), width: share(end(span) - span.started) },
      title: `${clock(span.started, length)}, ${duration(end(span) - span.started)}, ${span.outcome}`,
    });

  function row(step) {
    const own = spans.filter((span) => span.step === step.name);
    const idle = step.done ? "done" : job.ended ? "unfinished" : "waiting";
    const notes = [
      own.length ? OUTCOMES[own.at(-1).outcome][1] : idle,
      own.length && duration(own.reduce((sum, span) => sum + end(span) - span.started, 0)),
      own.length > 1 && plural(own.length, "attempt"),
      own.at(-1)?.cached && "cache hit",
    ];
    const flow = [["in", step.inputs], ["out", step.outputs]].map(([word, places]) =>
      places.length > 0 && h("span", {}, h("b", {}, word), " ", places.join(", ")));
    return h("li", {},
      h("strong", {}, step.name),
      h("span", { class: "state quiet" }, notes.filter(Boolean).join(" · ")),
      h("span", { class: "track" }, own.map(bar)),
      h("span", { class: "flow quiet" }, flow));
  }

  const restart = (mark) =>
    h("li", {}, h("b", {}, `Restart at ${clock(mark.time, now() - mark.time)}`), " ", mark.text);
  return [
    job.steps.length ? h("ol", {}, job.steps.map(row)) : h("p", { class: "quiet" }, "No step has started."),
    h("ul", { class: "restarts" }, marks.filter((mark) => mark.kind === "restart").map(restart)),
  ];
}
