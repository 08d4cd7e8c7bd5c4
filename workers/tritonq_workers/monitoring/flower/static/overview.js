// The Models page. Everything from the store goes in as textContent, never as markup.

import { draw } from "./chart.js";
import { counted, duration, percent, rate, whole } from "./format.js";
import { poll, request } from "./poll.js";

const BARS = 60, HOUR_MS = 3600000, UNKNOWN = "(unknown)";
const COUNTS = ["rows", "succeeded", "failed", "retries"];
const page = document.getElementById("overview");
const ranges = [...document.querySelectorAll("#ranges button")];
const slots = new Map(); // By model, then by slot number.
const cards = new Map();
let latest;

const copy = (template) => document.getElementById(template).content.firstElementChild.cloneNode(true);
const sum = (items, pick) => items.reduce((total, item) => total + pick(item), 0);
const failures = (counts) => counts.failed + counts.timed_out;
const slotAt = (time) => Math.floor(time / latest.slot_ms);
const minutes = () => Number((ranges.find((button) => location.hash === `#${button.value}m`) ?? ranges[0]).value);

function fill(element, values) {
  for (const slot of element.querySelectorAll("[data-show]")) {
    const text = values[slot.dataset.show];
    if (slot.textContent !== text) slot.textContent = text;
  }
  return element;
}

function remember(history) {
  for (const [model, fresh] of Object.entries(history)) {
    const kept = [...(slots.get(model) ?? [])].filter(([number]) => number >= slotAt(latest.now - HOUR_MS));
    slots.set(model, new Map([...kept, ...Object.entries(fresh).map(([number, counts]) => [Number(number), counts])]));
  }
}

function barsOf(model) {
  const length = (minutes() * 60000) / BARS;
  const first = Math.floor(latest.now / length) - BARS + 1;
  const bars = Array.from({ length: BARS }, (_, i) => ({
    from: (first + i) * length, to: (first + i + 1) * length, counts: Object.fromEntries(COUNTS.map((name) => [name, 0])),
  }));
  for (const [number, counts] of slots.get(model) ?? []) {
    const bar = bars[Math.floor((number * latest.slot_ms) / length) - first];
    if (bar) for (const name of COUNTS) bar.counts[name] += counts[name];
  }
  for (const bar of bars) {
    // The last bar is still filling. Count at least a second, or its first commit would dwarf the other bars.
    const seconds = Math.max(1000, Math.min(bar.to, latest.now) - bar.from) / 1000;
    bar.rates = Object.fromEntries(COUNTS.map((name) => [name, bar.counts[name] / seconds]));
  }
  return bars;
}

function showSummary(models) {
  const all = models.map(([, model]) => model);
  const [slowest, { oldest_wait }] = models.reduce(
    (worst, each) => (each[1].oldest_wait > worst[1].oldest_wait ? each : worst), ["nothing waits", { oldest_wait: 0 }]);
  fill(document.getElementById("summary"), {
    rows: rate(sum(all, (model) => model.rows_per_second)),
    jobs: rate(sum(all, (model) => model.jobs_per_second)),
    failed: `${counted(sum(all, (model) => failures(model.recent)), "failure")} in the last minute`,
    backlog: whole(sum(all, (model) => model.backlog_jobs)),
    backlog_rows: `${counted(sum(all, (model) => model.backlog_rows), "row")} to do`,
    oldest_wait: duration(oldest_wait),
    oldest_model: slowest,
  });
}

function serverBadge(name, health, dot) {
  const element = fill(copy("server"), { name, health });
  if (dot) element.querySelector(".status-dot").classList.add(`status-dot-${dot}`);
  return element;
}

function showServers({ workers, replicas }) {
  const tritons = Object.entries(replicas).map(([address, { up, problem, models }]) => {
    const health = up ? `${counted(Object.keys(models).length, "model")} ready` : `down: ${problem}`;
    return serverBadge(`Triton ${address}`, health, up ? "live" : "error");
  });
  document.getElementById("servers").replaceChildren(
    serverBadge(counted(workers, "worker"), workers ? "consuming" : "start one with tritonq worker", workers ? "live" : "error"),
    ...(tritons.length ? tritons : [serverBadge("Triton", "no worker reports on it")]),
  );
}

function newCard(name) {
  const card = copy("model");
  card.dataset.model = name;
  card.querySelector("a").href = `${page.dataset.jobs}?${new URLSearchParams(name === UNKNOWN ? {} : { model: name })}`;
  cards.set(name, card);
  return card;
}

function showModel(card, { name, model, bars }) {
  const inRange = (count) => sum(bars, (bar) => bar.counts[count]);
  const subtitle = name === UNKNOWN ? "names that no worker has seen in Triton" : `queue ${model.queue}`;
  fill(card, {
    name,
    subtitle: `${subtitle} · ${counted(model.total.rows, "row")} in all`,
    detail: model.detail ?? "",
    rows: rate(model.rows_per_second),
    jobs: rate(model.jobs_per_second),
    backlog: counted(model.backlog_jobs, "job"),
    backlog_rows: counted(model.backlog_rows, "row"),
    ...Object.fromEntries(["oldest_wait", "wait_p50", "wait_p95", "run_p50", "run_p95"].map((key) => [key, duration(model[key])])),
    chunk_fill: percent(model.chunk_fill),
    range: `in ${minutes()} min`,
    succeeded: whole(inRange("succeeded")),
    succeeded_total: whole(model.total.succeeded),
    retries: whole(inRange("retries")),
    retries_total: whole(model.total.retries),
    failed: whole(inRange("failed")),
    failed_total: whole(failures(model.total)),
  });
  for (const count of ["retries", "failed"]) {
    card.querySelector(`[data-show=${count}]`).classList.toggle("some", inRange(count) > 0);
  }
  draw(card.querySelector("[data-chart=rows]"), bars, ["rows"]);
  draw(card.querySelector("[data-chart=jobs]"), bars, ["succeeded", "failed"]);
}

function show() {
  for (const button of ranges) {
    button.ariaPressed = button.classList.toggle("active", Number(button.value) === minutes());
  }
  if (!latest) return;
  const models = Object.entries(latest.stats.models);
  showSummary(models);
  showServers(latest.stats);

  const views = models.map(([name, model]) => ({ name, model, bars: barsOf(name) }));
  views.sort((a, b) => (a.name === UNKNOWN) - (b.name === UNKNOWN));
  const busy = views.filter(({ model, bars }) => model.backlog_jobs || bars.some((bar) => Object.values(bar.counts).some(Boolean)));
  const list = document.getElementById("models");
  const wanted = busy.map(({ name }) => cards.get(name) ?? newCard(name));
  if (wanted.length !== list.children.length || wanted.some((card, i) => card !== list.children[i])) {
    list.replaceChildren(...wanted);
  }
  busy.forEach((view, i) => showModel(wanted[i], view));

  const idle = views.filter((view) => !busy.includes(view) && view.name !== UNKNOWN).map(({ name }) => name);
  const nothing = busy.length ? "" : "No models yet. They appear once a worker has reached Triton, or a job is submitted.";
  document.getElementById("idle").textContent = idle.length ? `Idle for ${minutes()} min: ${idle.join(", ")}` : nothing;
}

for (const button of ranges) button.onclick = () => location.replace(`#${button.value}m`);
addEventListener("hashchange", show);
addEventListener("resize", show);
show();

poll(async () => {
  const response = await request(`${page.dataset.metrics}?since=${latest ? slotAt(latest.now) : 0}`);
  const answer = await response.json().catch(() => ({ problem: `Flower answered with status ${response.status}` }));
  if (answer.problem) throw new Error(answer.problem);
  latest = answer;
  remember(answer.history);
  show();
});
