// Suspend, resume, run again and delete.

import { act, get, jobLink, jobPath } from "./api.js";
import { dialog } from "./dialog.js";
import { field, h } from "./dom.js";

const open = (job, { name }) => (location.hash = jobLink({ place: job.place, name }));
const hint = (text) => h("p", { class: "quiet" }, text);

function resume(job) {
  const settings = h("textarea", { rows: 3, spellcheck: "false", placeholder: "optimizer.lr=1e-5" });
  const nodes = h("input", { type: "number", min: 1, placeholder: "As before" });
  async function submit() {
    const lines = settings.value.split("\n").map((line) => line.trim()).filter(Boolean);
    open(job, await act(job, "resume", { settings: lines, nodes: nodes.valueAsNumber || null }));
  }
  const isOver = job.ended || job.deleted;
  const successor = job.place === "local" && !job.deleted ? "With other settings, it" : "It";
  return dialog(`Resume ${job.name}`, [{ verb: "Resume", submit }],
    hint("Training resumes from the last checkpoint."),
    isOver && hint(`${successor} does so as a new job.`),
    isOver && field("Settings to change, one on each line", settings),
    field("Nodes", nodes));
}

async function runAgain(job, signal) {
  const copy = await get(`jobs/${jobPath(job, "copy")}`, signal);
  const name = h("input", { value: copy.name, required: true, spellcheck: "false" });
  const text = h("textarea", { rows: 16, spellcheck: "false" }, copy.text);
  const submit = async () => open(job, await act(job, "run-again", { name: name.value, text: text.value }));
  return dialog(`Run ${job.name} again`, [{ verb: "Run", submit }],
    field("Name", name),
    field("Settings", text),
    copy.text.includes("<hidden>") && hint("Each <hidden> gets its value back when the job starts."),
    copy.destinations.length > 0 && hint(`Give the new job its own ${copy.destinations.join(" and ")}.`),
    copy.resumes && hint("With shunter/resume-from, it resumes from the checkpoint there. Remove that to start at step 1."));
}

async function remove(job, signal) {
  let onlyCopy;
  const send = (discardResults) => async () => {
    ({ onlyCopy } = await act(job, "delete", { discardResults }));
    if (!onlyCopy) location.hash = "#/";
  };
  const discard = { verb: "Delete the results", danger: true, submit: send(true) };
  if (job.deleted) {
    return dialog("Delete the only copy?", [discard],
      h("p", {}, `This deletes the results and checkpoints that were kept of ${job.name}. It cannot be undone.`));
  }
  await dialog(`Delete ${job.name}?`, [{ verb: "Delete", danger: true, submit: send(null) }],
    h("p", {}, `This ${job.ended ? "" : "stops and "}deletes the job.`),
    hint("If its volume holds the only copy of its results or checkpoints, you choose next whether to keep them."));
  if (!onlyCopy || signal.aborted) return;
  return dialog("Keep the only copy?", [discard, { verb: "Keep the results", submit: send(false) }],
    h("p", {}, `The results or checkpoints of ${job.name} may exist only at ${onlyCopy}.`),
    hint("The job is deleted either way. If you keep them, it stays in the list as Deleted, to fetch or resume."));
}

/** Returns a function that builds a job's buttons. Only one action runs at a time. */
export function buttons(refusal, signal) {
  let [job, isBusy] = [null, false];

  function button(key, label, action) {
    async function onclick() {
      if (isBusy) return;
      isBusy = true;
      refusal.textContent = "";
      try {
        await action(job, signal);
      } catch (error) {
        refusal.textContent = error.message;
      }
      isBusy = false;
    }
    return h("button", { "data-key": key, onclick }, label);
  }

  return (latest) => {
    job = latest;
    const pause = job.suspend || job.ended || job.deleted
      ? button("pause", "Resume", resume)
      : button("pause", "Suspend", () => act(job, "suspend"));
    const isUnreadable = job.reason === "Damaged" && !job.steps.length;
    return [
      job.phase !== "Complete" && !isUnreadable && pause,
      !job.deleted && !isUnreadable && button("again", "Run again", runAgain),
      button("delete", "Delete", remove),
    ];
  };
}
