// What was held over time: a plot by queue, and totals by queue, user and GPU model.

import { varied } from "../address.js";
import { el } from "../dom.js";
import { choiceFilter, filterBar, queueFilter, userFilter } from "../filters.js";
import { dateTime, rounded } from "../format.js";
import { badge, empty, extent, heading, quiet, section, table } from "../parts.js";
import { stackedPlot } from "../plot.js";
import { get, serviceNow } from "../service.js";

const HOUR_MS = 3600_000;
const DAY_MS = 24 * HOUR_MS;
const STEPS = {
  hour: {
    ms: HOUR_MS,
    labels: { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" },
  },
  // The service's days are those of UTC.
  day: { ms: DAY_MS, labels: { month: "short", day: "numeric", timeZone: "UTC" } },
};
/** The keys are the values in the address, where "" is the default. */
const PERIODS = new Map([
  ["1d", { label: "Last 24 hours", days: 1, step: "hour" }],
  ["", { label: "Last 7 days", days: 7, step: "hour" }],
  ["30d", { label: "Last 30 days", days: 30, step: "day" }],
  ["365d", { label: "Last 365 days", days: 365, step: "day" }],
]);
/** `field` is that of the service's reply, and `perUnit` of it are one unit held for a second. */
const RESOURCES = new Map([
  ["", { label: "GPUs", field: "gpu_seconds", perUnit: 1, unit: "GPUs" }],
  ["cores", { label: "Cores", field: "cpu_seconds", perUnit: 1, unit: "Cores" }],
  ["memory", { label: "Host memory", field: "host_memory_mib_seconds", perUnit: 1024, unit: "GiB of host memory" }],
]);
/** With more queues than colours, the lightest are drawn as one. */
const MAX_SERIES = 8;
const MAX_ROWS = 50;
const PAGE_ITEMS = 1000;

export async function usage({ query: { period: periodKey, resource: resourceKey, user, queue } }) {
  const period = PERIODS.get(periodKey) ?? PERIODS.get("");
  const resource = RESOURCES.get(resourceKey) ?? RESOURCES.get("");
  const step = STEPS[period.step];
  // The service's figures are exact for a period that starts on a whole step.
  const since_ms = Math.ceil((serviceNow() - period.days * DAY_MS) / step.ms) * step.ms;

  const queueList = await get("queues");
  const byQueue = await heaviestFirst({ by: "queue", step: period.step, since_ms, user, queue }, resource);
  const samePeriod = { since_ms, until_ms: byQueue.until_ms, user, queue };
  const byUser = await heaviestFirst({ by: "user", ...samePeriod }, resource);
  const byModel = await heaviestFirst({ by: "model", ...samePeriod }, resource);

  const options = (choices) => [...choices].map(([key, { label }]) => [key, label]);
  const controls = [
    heading(
      "Usage",
      quiet(`what was held, busy or not, up to ${dateTime(byQueue.until_ms)}`),
      simulatedShare(byQueue.items),
    ),
    filterBar(
      choiceFilter("Period", "period", options(PERIODS)),
      choiceFilter("Plot", "resource", options(RESOURCES)),
      queueFilter(queueList),
      userFilter(),
    ),
  ];
  if (byQueue.items.length === 0) return [controls, empty("Nothing was held in this period.")];
  return [
    controls,
    plot(byQueue, resource, period.step),
    totalSection("queue", "Queue", byQueue.items),
    totalSection("user", "User", byUser.items),
    totalSection("model", "GPU model", byModel.items),
  ];
}

/** The items of all pages, with the period that was counted. */
async function heaviestFirst(query, { field }) {
  let page = await get("usage", { ...query, limit: PAGE_ITEMS });
  const { since_ms, until_ms } = page;
  const items = [...page.items];
  while (page.next !== null) {
    page = await get("usage", { ...query, since_ms, until_ms, cursor: page.next, limit: PAGE_ITEMS });
    items.push(...page.items);
  }
  items.sort((a, b) => b[field] - a[field]);
  return { items, since_ms, until_ms };
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const nameOf = (item) => item.name || "(none)";

function simulatedShare(items) {
  const simulated = sum(items.map((item) => item.simulated_gpu_seconds));
  const all = sum(items.map((item) => item.gpu_seconds));
  if (simulated === 0) return null;
  return badge(simulated < all ? `${rounded((100 * simulated) / all)}% simulated` : "simulated", "warn");
}

function plot({ items, since_ms, until_ms }, { field, perUnit, unit }, stepName) {
  const used = items.filter((item) => item[field] > 0);
  if (used.length === 0) return empty("None of this was booked in this period.");
  const step = STEPS[stepName];
  const starts = used[0].series.map((point) => point.from_ms);
  // The last step is not over yet, so its mean is that of the part that has passed.
  const seconds = starts.map((start) => (Math.min(start + step.ms, until_ms) - Math.max(start, since_ms)) / 1000);
  const means = (group) =>
    seconds.map((length, index) => sum(group.map((item) => item.series[index][field])) / perUnit / length || 0);

  const named = used.length > MAX_SERIES ? used.slice(0, MAX_SERIES - 1) : used;
  const series = named.map((item, index) => ({ name: nameOf(item), tone: `holder-${index}`, values: means([item]) }));
  const others = used.slice(named.length);
  if (others.length > 0) series.push({ name: `${others.length} other queues`, tone: "others", values: means(others) });

  const format = new Intl.DateTimeFormat("en", step.labels);
  const times = starts.map((start) => format.format(start));
  return stackedPlot({ title: `${unit} held by each queue, as the mean of each ${stepName}`, times, series });
}

function totalSection(key, title, items) {
  const allGpuSeconds = sum(items.map((item) => item.gpu_seconds));
  const hours = (seconds) => rounded(seconds / 3600);
  const row = (item) => {
    const canFilter = key !== "model" && item.name !== "";
    return [
      item.name,
      canFilter ? el("a.name", { href: varied({ [key]: item.name }) }, item.name) : nameOf(item),
      hours(item.gpu_seconds),
      allGpuSeconds > 0 && `${Math.round((100 * item.gpu_seconds) / allGpuSeconds)}%`,
      hours(item.cpu_seconds),
      hours(item.host_memory_mib_seconds / 1024),
    ];
  };
  const rows = items.slice(0, MAX_ROWS).map(row);
  const totals = table([title, "#GPU-hours", "#Share", "#Core-hours", "#GiB-hours"], rows);
  return section(`By ${key}`, el("div.totals", totals), extent(rows.length, items.length));
}
