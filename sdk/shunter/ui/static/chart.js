// A chart that fits its box, with a cursor that follows the pointer or the arrow keys.

import { h, put, svg } from "./dom.js";
import { clock, count, number } from "./format.js";
import { colour, plot } from "./plot.js";

const MOVES = { ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity };

const nearest = (points, at) =>
  points.reduce((a, b) => (Math.abs(b[0] - at) < Math.abs(a[0] - at) ? b : a));

/** A line's point nearest to `at`. It has none before its start or after its end. */
const pointAt = (points, at) => points.length > 0 && at >= points[0][0] && at <= points.at(-1)[0] && nearest(points, at);

export function chart(signal) {
  const [title, legend] = [h("h3"), h("span", { class: "legend" })];
  const [picture, cursor] = [svg("g"), svg("g")];
  const canvas = svg("svg", {
    tabindex: 0,
    role: "img",
    onpointermove: (event) => frame && point(frame.x.value(event.clientX - canvas.getBoundingClientRect().x)),
    onpointerleave: () => point(null),
    onblur: () => point(null),
    onkeydown,
  }, picture, cursor);
  const element = h("figure", { class: "card chart" }, h("figcaption", {}, title, legend), canvas);
  let [data, frame, drawn, at] = [null, null, "", null];

  function onkeydown(event) {
    if (!frame || !Object.hasOwn(MOVES, event.key)) return;
    event.preventDefault();
    const stops = [...new Set(data.lines.flatMap((line) => line.points.map(([x]) => x)))];
    stops.sort((a, b) => a - b);
    const here = stops.findLastIndex((stop) => stop <= (at ?? Infinity));
    point(stops[Math.max(0, Math.min(stops.length - 1, here + MOVES[event.key]))]);
  }

  /** Without a place, the legend has each line's last value. One from another step names its step. */
  function point(wanted) {
    if (!frame) return;
    at = wanted === null ? null : nearest(data.lines.flatMap((line) => line.points), wanted)[0];
    const found = data.lines.map(({ points }) => (at === null ? points.at(-1) : pointAt(points, at)));
    const place = (x) => (data.axis === "time" ? clock(x, frame.x.span) : `${data.axis} ${count(Math.round(x))}`);
    const where = at !== null && place(at);
    const isElsewhere = ([x]) => data.axis === "step" && (at === null ? found.some((spot) => spot && spot[0] !== x) : x !== at);
    const value = (spot) => [
      h("b", {}, spot ? number(spot[1]) : "none"),
      spot && isElsewhere(spot) && h("span", { class: "quiet" }, ` at ${place(spot[0])}`),
    ];
    legend.ariaLive = document.activeElement === canvas && where ? "polite" : "off";
    put(legend, where && h("span", { class: "quiet" }, where), data.lines.map((line, index) =>
      h("span", { class: `entry ${colour(index)}` },
        data.lines.length > 1 && `${line.label} `, value(found[index]))));
    put(cursor, where && [
      svg("path", { class: "cursor", d: `M${frame.x(at)} ${frame.top}V${frame.floor}` }),
      found.map((spot, index) =>
        spot ? svg("circle", { class: colour(index), cx: frame.x(spot[0]), cy: frame.y(spot[1]), r: 4 }) : null),
    ]);
  }

  function draw() {
    const { width, height } = canvas.getBoundingClientRect();
    const state = JSON.stringify([data, width, height]);
    if (!data || !width || state === drawn) return;
    drawn = state;
    title.textContent = data.title;
    canvas.ariaLabel = `${data.title} by ${data.axis}. The arrow keys read its values.`;
    frame = data.lines.some((line) => line.points.length) && plot(data, width, height);
    put(picture, frame?.shapes);
    if (frame) point(at);
    else [legend, cursor].forEach((part) => put(part));
  }

  const watcher = new ResizeObserver(() => requestAnimationFrame(draw));
  watcher.observe(element);
  signal.addEventListener("abort", () => watcher.disconnect());
  return {
    element,
    show(given) {
      data = given;
      draw();
    },
  };
}
