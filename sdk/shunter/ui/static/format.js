// Formats numbers and times.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const timeOfDay = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const dayAndTime = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23",
});

export function number(given) {
  const value = Number(given);
  if (!Number.isFinite(value)) return String(given);
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return Number(value.toPrecision(3)).toExponential();
  return size >= 1e4 ? compact.format(value) : String(Number(value.toPrecision(4)));
}

/** For an axis, where 5K should stand beside 10K. */
export const brief = (value) => (Math.abs(value) >= 1e3 && Math.abs(value) < 1e4 ? compact.format(value) : number(value));

export const count = (value) => value.toLocaleString("en");

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const [days, hours, minutes] = [86400, 3600, 60].map((unit) => Math.floor(whole / unit));
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes >= 10 ? `${minutes} min` : minutes ? `${minutes} min ${whole % 60} s` : `${whole} s`;
}

export const now = () => Date.now() / 1000;

export const seconds = (timestamp) => Date.parse(timestamp) / 1000;

export function age(timestamp) {
  const past = now() - seconds(timestamp);
  return past < 60 ? "just now" : `${duration(past).split(" ", 2).join(" ")} ago`;
}

export function clock(moment, span = 0) {
  const date = new Date(moment * 1000);
  return Number.isNaN(+date) ? "" : (span > 43200 ? dayAndTime : timeOfDay).format(date);
}
