// The metrics' display names, and which of them share a chart.

const GIB = 2 ** 30;
const withHeldOut = (name, title) => [
  [name, { title, label: "training" }],
  [`held_out_${name}`, { title, label: "held-out", alone: `Held-out ${title.toLowerCase()}` }],
];
const KNOWN = new Map([
  ...withHeldOut("reward", "Reward"),
  ...withHeldOut("loss", "Loss"),
  ...withHeldOut("reward_margin", "Reward margin"),
  ...withHeldOut("reward_accuracy", "Reward accuracy"),
  ["chosen_reward", { title: "Rewards", label: "chosen", alone: "Chosen reward" }],
  ["rejected_reward", { title: "Rewards", label: "rejected", alone: "Rejected reward" }],
  ["reward_std", { title: "Reward spread", fromZero: true }],
  ["groups_without_signal", { title: "Groups without signal, share", fromZero: true }],
  ["completion_length", { title: "Completion length", fromZero: true }],
  ["completions_cut_off", { title: "Completions cut off, share", fromZero: true }],
  ["kl", { title: "KL divergence" }],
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
  const reward = series.name.match(/^rewards\/(.+)$/)?.[1];
  const other = reward ? { title: "Each reward", label: reward, alone: `Reward ${reward}` } : { title: series.name };
  const known = KNOWN.get(key) ?? other;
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
