// Requests to the server that served this page.

/** Moves the key out of the URL, so that a shared link does not carry it. */
export function takeKey() {
  const given = location.hash.match(/^#key=([\w-]+)$/);
  if (!given) return;
  localStorage.setItem("key", given[1]);
  history.replaceState(null, "", "#/");
}

export const jobPath = (job, ...rest) =>
  [job.place, job.reference ?? job.name, ...rest].map(encodeURIComponent).join("/");

export const jobLink = (job) => `#/job/${jobPath(job)}`;

async function ask(path, options) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("key")}` };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new Error("shunter ui does not answer. Start it again, and open the URL that it prints.");
  });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error), { status: response.status });
  return answer;
}

export const get = (path, signal) => ask(path, { signal });

export function act(job, action, fields = {}) {
  const body = JSON.stringify({ uid: job.uid, ...fields });
  return ask(`jobs/${jobPath(job, action)}`, { method: "POST", body });
}

/** Runs `look` until `signal` aborts, and pauses while the tab is hidden. Errors go to `notice`. */
export async function poll(signal, seconds, notice, look) {
  do {
    let problem = "";
    try {
      await look();
    } catch (error) {
      problem = error.message;
    }
    if (signal.aborted) return;
    if (notice.textContent !== problem) notice.textContent = problem;
    do await new Promise((wake) => setTimeout(wake, seconds * 1000));
    while (document.hidden && !signal.aborted);
  } while (!signal.aborted);
}
