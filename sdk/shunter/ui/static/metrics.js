// The metrics' display names, and which of them share a chart.

const GIB = 2 ** 30;
const KNOWN = new Map([
  ["loss", { title: "Loss", label: "training" }],
  ["held_out_loss", { title: "Loss", label: "held-out", alone: "Held-out loss" }],
  ["lr", { title: "Learning rate" }],
  ["tokens_per_second", { title: "Tokens/s", fromZero: true }],
  ["grad_norm", { title: "Gradient norm" }],
  ["/cpu", { title: "CPU, cores", fromZero: true }],
  ["/memory", { title: "Memory, GiB", unit: GIB, fromZero: true }],
  ["/accelerator", { title: "Accelerator, %", fromZero: true }],
  ["/accelerator_memory", { title: "Accelerator memory, GiB", unit: GIB, fromZero: true }],
]);
const ORDER = [...KNOWN.keys()];

function describe(series) {
  const [, node, use] = series.name.match(/^([^/]+-\d+)(\/.+)$/) ?? [];
  const key = KNOWN.has(use) ? use : series.name;
  const known = KNOWN.get(key) ?? { title: series.name };
  const isOfNode = key === use;
  return {
    ...series,
    ...known,
    label: isOfNode ? node : known.label ?? series.name,
    alone: isOfNode ? `${known.title} (${node})` : known.alone ?? known.title,
    order: KNOWN.has(key) ? ORDER.indexOf(key) : ORDER.indexOf("/cpu") - 0.5,
    points: series.points.map(([x, y]) => [x, y / (known.unit ?? 1)]),
  };
}

export const metrics = (history) =>
  history.series
    .filter((series) => series.points.length && series.name !== "steps") // the total is no curve
    .map(describe)
    .sort((a, b) => a.order - b.order || a.name.localeCompare(b.name, "en", { numeric: true }));
