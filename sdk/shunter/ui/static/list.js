// The jobs, with filters.

import { get, jobLink, jobPath, poll } from "./api.js";
import { MOST_COMPARED } from "./compare.js";
import { field, h, heading, notice, option, redraw, remembered, table } from "./dom.js";
import { age, count, duration, number, plural } from "./format.js";
import { phase, progress, secondsLeft } from "./status.js";

const PAGE = 100;
const PHASES = ["Active", "Pending", "Suspended", "Complete", "Failed", "Deleted"];
const COLUMNS = ["Name", "Phase", "Progress", "Loss", "Left", "Restarts", "Runtime", "Where", "Created"];
const chosen = new Set(JSON.parse(sessionStorage.getItem("chosen")));

function matches(job, filters) {
  const words = [job.name, job.runtime, job.phase, ...job.labels].join(" ").toLowerCase();
  const isActive = !job.ended && !job.deleted && job.phase !== "Suspended";
  return (
    filters.text.value.toLowerCase().split(/\s+/).every((word) => words.includes(word)) &&
    ["", job.phase, isActive && "Active"].includes(filters.phase.value) &&
    ["", job.place].includes(filters.place.value)
  );
}

function row(job, changed) {
  const key = jobPath(job);
  const box = h("input", {
    type: "checkbox",
    "aria-label": `Compare ${job.name}`,
    "data-key": `box ${key}`,
    checked: chosen.has(key),
    disabled: !chosen.has(key) && chosen.size >= MOST_COMPARED,
    onchange() {
      if (!chosen.delete(key)) chosen.add(key);
      sessionStorage.setItem("chosen", JSON.stringify([...chosen]));
      changed();
    },
  });
  const cells = [
    h("span", { class: "named" }, box, h("a", { href: jobLink(job), "data-key": key }, job.name)),
    phase(job),
    progress(job),
    job.metrics.loss && number(job.metrics.loss),
    secondsLeft(job) && duration(job.secondsLeft),
    job.restarts,
    job.runtime,
    job.place,
    h("time", { datetime: job.created, title: job.created }, age(job.created)),
  ];
  return h("tr", {}, cells.map((cell) => h("td", {}, cell)));
}

export function listPage(places, signal) {
  const byPlace = new Map();
  const [rows, foot] = [h("tbody"), h("p", { class: "foot quiet" })];
  const compare = h("button", { onclick: () => (location.hash = `#/compare/${[...chosen].join("/")}`) });
  const choice = (values) => h("select", { oninput: draw }, option("", "Any"), values.map((value) => option(value)));
  const filters = {
    text: remembered("search", h("input", { type: "search", placeholder: "Name, runtime or label", oninput: draw })),
    phase: remembered("phase", choice(PHASES)),
    place: remembered("place", choice(places)),
  };
  let most = PAGE;
  // An earlier server on this port may have had other backends.
  for (const key of chosen) if (!places.includes(key.split("/")[0])) chosen.delete(key);

  function draw() {
    const all = [...byPlace.values()].flat();
    const found = all.filter((job) => matches(job, filters));
    found.sort((a, b) => b.created.localeCompare(a.created) || a.name.localeCompare(b.name));
    const more = () => {
      most += PAGE;
      draw();
    };
    redraw(rows, found.slice(0, most).map((job) => row(job, draw)));
    if (!all.length) redraw(foot, byPlace.size ? "No jobs yet. Start one with shunter run." : "Loading…");
    else {
      redraw(foot, `${count(Math.min(most, found.length))} of ${plural(all.length, "job")}`,
        found.length > most && h("button", { "data-key": "more", onclick: more }, "Show more"));
    }
    compare.textContent = chosen.size ? `Compare ${chosen.size}` : "Compare";
    compare.disabled = chosen.size < 2;
  }

  // Poll each backend separately, so that an unreachable cluster does not hide local runs.
  const notices = places.map((place) => {
    const problem = notice();
    poll(signal, 2, problem, async () => {
      const jobs = (await get(`jobs/${place}`, signal)).map((job) => ({ ...job, place }));
      const keys = new Set(jobs.map((job) => jobPath(job)));
      for (const key of chosen) if (key.startsWith(`${place}/`) && !keys.has(key)) chosen.delete(key);
      byPlace.set(place, jobs);
      draw();
    });
    return problem;
  });
  draw();
  return [
    heading("Jobs"),
    notices,
    h("div", { class: "toolbar" },
      field("Search", filters.text),
      field("Phase", filters.phase),
      places.length > 1 && field("Where", filters.place),
      compare),
    h("div", { class: "card jobs" }, table(COLUMNS, rows), foot),
  ];
}
