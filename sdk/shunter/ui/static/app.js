// Routing: shows the page that the URL names.

import { get, takeKey } from "./api.js";
import { comparePage } from "./compare.js";
import { h, heading, put } from "./dom.js";
import { jobPage } from "./job.js";
import { listPage } from "./list.js";

const main = document.querySelector("main");
let leaving = new AbortController();

async function show() {
  takeKey();
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  document.querySelector("dialog")?.close();
  try {
    const places = await get("places", signal);
    document.querySelector("#places").textContent = `Jobs ${Object.values(places).join(" and ")}`;
    put(main, page(Object.keys(places), signal));
  } catch (error) {
    if (signal.aborted) return;
    put(main, heading("Not connected"), h("p", { class: "notice" }, error.message));
  }
  const title = main.querySelector("h1");
  document.title = `${title.textContent} · Shunter`;
  title.focus();
}

function page(places, signal) {
  const [kind, ...rest] = location.hash.split("/").slice(1).map(decodeURIComponent);
  const jobs = [];
  for (let at = 0; at + 1 < rest.length; at += 2) jobs.push({ place: rest[at], name: rest[at + 1] });
  if (kind === "job" && jobs.length) return jobPage(jobs[0], signal);
  if (kind === "compare" && jobs.length) return comparePage(jobs, signal);
  return listPage(places, signal);
}

/** Ignores the second click of a double click, and key repeats, which would confirm the dialog just opened. */
function dropRepeats(event) {
  const isRepeat = event.type === "click"
    ? event.detail > 1 && event.target.closest(".buttons button")
    : event.repeat && event.key === "Enter" && !event.target.matches("textarea");
  if (!isRepeat) return;
  event.preventDefault();
  event.stopPropagation();
}

for (const type of ["click", "keydown"]) addEventListener(type, dropRepeats, { capture: true });
addEventListener("hashchange", show);
show();
