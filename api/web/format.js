// Turns numbers, times and the service's messages into text.

const MIB_PER_GIB = 1024;
const MIB_PER_TIB = 1024 * 1024;

export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capitalized = (word) => word[0].toUpperCase() + word.slice(1);

/** To three significant digits, but with all digits before the point. */
export function rounded(value) {
  if (value >= 100) return number(Math.round(value));
  return value.toLocaleString("en", {
    maximumSignificantDigits: 3,
    maximumFractionDigits: 3,
    roundingPriority: "lessPrecision",
  });
}

export function memory(mib) {
  if (mib >= MIB_PER_TIB) return `${rounded(mib / MIB_PER_TIB)} TiB`;
  if (mib >= MIB_PER_GIB) return `${rounded(mib / MIB_PER_GIB)} GiB`;
  return `${number(mib)} MiB`;
}

/** Such as "4 cores, 8 GiB". Either may be undefined. */
export function coresAndMemory(cpus, mib) {
  const parts = [cpus && counted(cpus, "core"), mib && memory(mib)];
  return parts.filter(Boolean).join(", ");
}

/** Such as "45 s", "12 min" or "2 h 5 min". */
export function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours >= 48) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  if (hours >= 1) return `${hours} h ${minutes % 60} min`;
  if (minutes >= 2) return `${minutes} min`;
  return `${Math.max(0, Math.floor(seconds))} s`;
}

const DATE_TIME = new Intl.DateTimeFormat("en", {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
});

/** In the visitor's time zone. */
export const dateTime = (ms) => DATE_TIME.format(ms);

/** Makes a sentence of one of the service's messages. A leading name such as `n1` is not capitalized. */
export const sentence = (text) => text.replace(/^[a-z]+ /, capitalized).replace(/\.?$/, ".");

/** As `--free` takes them: `0,1,4-7`. */
export function gpuList(gpus) {
  const runs = [];
  for (const gpu of gpus.toSorted((a, b) => a - b)) {
    const lastRun = runs.at(-1);
    if (lastRun?.at(-1) === gpu - 1) lastRun.push(gpu);
    else runs.push([gpu]);
  }
  return runs.map((run) => (run.length > 2 ? `${run[0]}-${run.at(-1)}` : run)).join(",");
}
