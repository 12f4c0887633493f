// Several runs on one chart, and their settings side by side.

import { get, jobLink, jobPath, poll } from "./api.js";
import { chart } from "./chart.js";
import { field, h, heading, notice, option, redraw, remembered, section, table } from "./dom.js";
import { metrics } from "./metrics.js";
import { colour } from "./plot.js";
import { phase } from "./status.js";

export const MOST_COMPARED = 8;

/** Each name that any run has, with every run's value. */
function entries(runs) {
  const groups = [...new Set(runs.flatMap((run) => Object.keys(run.configuration)))];
  return groups.flatMap((group) => {
    const own = runs.map((run) => new Map(Object.entries(run.configuration[group])));
    const names = [...new Set(own.flatMap((values) => [...values.keys()]))];
    const value = (values, name) => values.get(name) ?? (group === "Settings" && values.has("config") ? "as in its config" : null);
    return names.map((name) => ({ group, name, values: own.map((values) => value(values, name)) }));
  });
}

function rows(some, columns) {
  const cell = (value) => h("td", { class: value === null && "quiet" }, value ?? "not set");
  return [...Map.groupBy(some, (entry) => entry.group)].map(([group, own]) =>
    h("tbody", {},
      h("tr", {}, h("th", { scope: "rowgroup", colspan: columns + 1 }, group)),
      own.map(({ name, values }) => h("tr", {}, h("th", { scope: "row" }, name), values.slice(0, columns).map(cell)))));
}

function tables(runs) {
  const all = entries(runs);
  const differs = ({ values }) => new Set(values).size > 1;
  const titles = runs.map((run, index) => [
    h("a", { href: jobLink(run), class: `entry ${colour(index)}`, "data-key": jobPath(run) }, run.name),
    ` ${run.place} `,
    phase(run),
  ]);
  return [
    table(["", ...titles], rows(all.filter(differs), runs.length)),
    h("table", {}, rows(all.filter((entry) => !differs(entry)), 1)),
  ];
}

export function comparePage(addresses, signal) {
  const [problem, picture] = [notice(), chart(signal)];
  const [different, same] = [h("div", { class: "card values" }), h("div", { class: "card values" })];
  const metric = h("select", { onchange });
  const isLog = remembered("log scale", h("input", { type: "checkbox", onchange: draw }));
  let runs = [];

  function onchange() {
    sessionStorage.setItem("metric", metric.value);
    draw();
  }

  function draw() {
    const all = runs.map((run) => metrics(run.history));
    const known = new Map(all.flat().map((line) => [line.name, line]));
    const wanted = known.get(sessionStorage.getItem("metric")) ?? [...known.values()][0];
    redraw(metric, [...known.values()].map((line) => option(line.name, line.alone)));
    if (!wanted) return picture.show({ title: "No metrics yet", lines: [] });
    metric.value = wanted.name;
    const lines = runs.map((run, index) => {
      const points = all[index].find((line) => line.name === wanted.name && line.axis === wanted.axis)?.points ?? [];
      // Runs start at different times, so each is measured from its own start.
      const start = wanted.axis === "time" ? points[0]?.[0] : 0;
      const kept = points.filter(([, y]) => y > 0 || !isLog.checked);
      return { name: run.name, label: run.name, points: kept.map(([x, y]) => [x - start, y]) };
    });
    const axis = wanted.axis === "time" ? "second" : "step";
    picture.show({ title: `${wanted.alone}, by ${axis}`, axis, lines, isLog: isLog.checked });
  }

  poll(signal, 2, problem, async () => {
    const read = async (address) => ({ ...(await get(`jobs/${jobPath(address)}`, signal)), place: address.place });
    const answers = await Promise.allSettled(addresses.slice(0, MOST_COMPARED).map(read));
    runs = answers.flatMap((answer) => answer.value ?? []);
    tables(runs).forEach((part, index) => redraw([different, same][index], part));
    draw();
    const failure = answers.find((answer) => answer.reason);
    if (failure) throw failure.reason;
  });
  return [
    heading("Compare runs"),
    problem,
    h("div", { class: "toolbar" }, field("Metric", metric), h("label", { class: "named" }, isLog, "Log scale")),
    h("div", { class: "comparison" }, picture.element),
    section("What differs", different),
    section("What is the same", same),
  ];
}
