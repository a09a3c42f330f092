const byId = new Map(data.groups.map((group) => [group.id, group]));
const [search, list, detail] = ["search", "groups", "detail"].map((id) => document.getElementById(id));
const LISTED = 100, OCCURRENCES = 12, RELATED = 20;
let current = null;

const tags = (group) => [
  make("span.tag.kind", null, group.kind),
  group.known && make("span.tag.known", null, "known"),
  group.regression && make("span.tag", null, "regression"),
  group.child && make("span.tag", null, "child process"),
];
const harm = (group) =>
  `${some(group.count, "crash", "es")} in ${some(group.jobs, "job")}${group.rate ? ` · rate ${percent(group.rate)}` : ""}`;
const link = (href, text) => (href ? make("a", { href }, text) : text);
const linked = (text) => text.split(/(?<!\S)(https?:\/\/[^\s<>@]+)(?!\S)/).map((part, at) =>
  (at % 2 ? link(part, part.includes("/compare/") ? "compare" : "job") : part));
const facts = (rows) => rows.length && make("dl", null, rows.map(([name, lines]) => [
  make("dt", null, name), lines.map((line) => make("dd", null, data.linked.includes(name) ? linked(line) : line)),
]));

/** Adds `size` items to `holder`, and returns a button that adds the next. */
function paged(holder, items, size, draw) {
  let shown = 0;
  const button = make("button", { onclick: () => add()[0].querySelector("a")?.focus() });
  function add() {
    const added = items.slice(shown, (shown += shown ? LISTED : size)).map(draw);
    holder.append(...added);
    button.textContent = `Show more (${number(items.length - shown)} left)`;
    button.hidden = shown >= items.length;
    return added;
  }
  add();
  return button;
}

function stack(title, runs) {
  const frame = (at) => make("div", null, make("b", null, data.frames[at][0]), " ", make("span.quiet", null, data.frames[at][1]));
  return runs.length && card("section.half", title, make("div.frames", null, runs.map(([matters, frames]) =>
    (matters ? frames.map(frame) : make("details", null, make("summary", null, some(frames.length, "more frame")), frames.map(frame))))));
}

function occurrences(group) {
  const columns = [
    ["Date UTC", 0, (o) => make("td.whole", null, o[0])],
    ["Context", 1, (o) => make("td", null, o[1])],
    ["Commit", 2, (o) => make("td.whole", null, make("code", null, o[2].slice(0, 7)))],
    ["Job", 3, (o) => make("td", null, link(o[4], o[3]))],
    ["Test", 5, (o) => make("td", null, make("code", null, o[5]))],
  ].filter(([, field]) => group.occurrences.some((o) => o[field]));
  const body = make("tbody");
  const more = paged(body, group.occurrences, OCCURRENCES, (o) => make("tr", null, columns.map(([, , cell]) => cell(o))));
  const head = make("thead", null, make("tr", null, columns.map(([name]) => make("th", { scope: "col" }, name))));
  return card("section", "Occurrences, newest first", scrolling("Occurrences", make("table.occurrences", null, head, body)), more);
}

function family(group) {
  const found = data.families[group.family];
  if (!found) return null;
  const others = found.groups.filter((id) => id !== group.id && byId.has(id)).map((id) => byId.get(id));
  const items = make("ul");
  const more = paged(items, others, RELATED, (other) =>
    make("li", null, link(`#${other.id}`, `${other.kind}: ${other.name}`), ` (${number(other.count)})`));
  const title = `Perhaps one bug with ${some(found.groups.length - 1, "other group")}: ${some(found.count, "crash", "es")} in all`;
  return card("section", title, items, more, facts(found.rows));
}

function environment(group) {
  const found = data.environments[group.environment];
  return found && card("section", "Environment of the crash shown", facts(found.rows), found.packages.length &&
    make("details", null, make("summary", null, some(found.packages.length, "package")), make("pre", null, found.packages.join("\n"))));
}

const describe = (group) => [
  make("a.back", { href: "#" }, "← All groups"),
  make("section", null,
    make("div.row", null, tags(group), make("span.quiet", null, `${harm(group)} · ${group.strength} signature`),
      make("a", { href: `#${group.id}`, title: "A link to this group" }, `#${group.id}`)),
    make("h2", { tabIndex: -1 }, group.name),
    make("p", null, group.cause),
    group.known && make("p", null, "Known issue: ", link(group.known, group.known)),
    group.message && make("pre", null, group.message),
    facts(group.rows)),
  ...group.culprit.map(([title, runs]) => stack(`${title}, innermost first`, runs)),
  timeline(group),
  grid(group),
  stack("Native stack, innermost first", group.native),
  stack("Python stack, innermost first", group.python),
  family(group),
  occurrences(group),
  card("section", "What to try", make("ul", null, group.advice.map((line) => make("li", null, line))),
    group.commands.map((line) => make("pre", null, line))),
  environment(group),
].filter(Boolean);

function haystack(group) {
  const frames = [...group.culprit.flatMap(([, runs]) => runs), ...group.native, ...group.python].flatMap(([, run]) => run.flatMap((at) => data.frames[at]));
  const words = [`crashsite${group.id}`, `${group.kind}: ${group.name}`, group.cause, group.message, group.known && `known ${group.known}`];
  return [...new Set([...words, ...frames, ...group.occurrences.flat(), ...group.rows.flat(2)])].join("\n").toLowerCase();
}

function mark() {
  for (const entry of list.querySelectorAll("a")) entry.ariaCurrent = entry.hash === `#${current?.id}` ? "true" : null;
}

/** A link to where the page is already changes no address, so no event would follow it. */
function reopen() {
  if (this.hash === location.hash) route();
}

function filter() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = data.groups.filter((group) => words.every((word) => (group.text ??= haystack(group)).includes(word)));
  list.replaceChildren();
  document.getElementById("more").replaceChildren(paged(list, found, LISTED, (group) => make("li", null,
    make("a", { href: `#${group.id}`, onclick: reopen },
      make("span.row", null, tags(group)), make("code", null, group.name), make("span.quiet", null, harm(group))))));
  document.getElementById("found").textContent = words.length
    ? `${number(found.length)} of ${some(data.groups.length, "group")} match.`
    : "Ranked by the jobs that each one hit.";
  mark();
}

function route(event) {
  const wanted = byId.get(location.hash.replace(/^#(f-)?/, ""));
  document.body.classList.toggle("reading", Boolean(wanted));
  current = wanted ?? current ?? data.groups[0];
  if (!current) return;
  detail.replaceChildren(...describe(current));
  document.title = `${current.kind}: ${current.name} · crashsite`;
  mark();
  if (wanted) {
    detail.querySelector("h2").focus({ preventScroll: true });
    scrollTo(0, 0);
  } else if (event) list.querySelector("[aria-current]")?.focus();
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const stops = [search, ...list.querySelectorAll("a")], at = stops.indexOf(event.target);
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "/" && event.target !== search) {
    document.body.classList.remove("reading");
    search.select();
    search.focus();
  } else if (move && at >= 0) stops[at + move]?.focus();
  else if (event.key === "Enter" && at === 0) stops[1]?.click();
  else if (event.key === "Escape" && at < 0) {
    document.body.classList.remove("reading");
    (list.querySelector("[aria-current]") ?? search).focus();
  } else return;
  event.preventDefault();
}

function heading() {
  const { jobs, scanned, missing, reasons } = data.coverage;
  const crashes = data.groups.reduce((sum, group) => sum + group.count, 0);
  document.getElementById("totals").textContent =
    crashes ? `${some(crashes, "crash", "es")} in ${some(data.groups.length, "group")}` : "No crash found";
  const why = Object.entries(reasons).map(([reason, count]) => `${number(count)} ${reason}`).join(", ");
  document.getElementById("coverage").append(make("div.quiet", null,
    jobs ? `Coverage: ${number(scanned)} of ${some(jobs, "job")} scanned` : "No CI job was swept, so there are no rates.",
    missing && `; ${number(missing)} missing (${why}). A missing log is not a pass.`,
    jobs && make("div.meter", null, make("i", { style: { width: `${(100 * scanned) / jobs}%` } }))));
  if (!crashes && !jobs) detail.append(card("section", "Fill the store with", make("pre", null, "crashsite run -- pytest\ncrashsite sweep github:OWNER/REPO")));
}

heading();
filter();
route();
search.addEventListener("input", filter);
addEventListener("hashchange", route);
addEventListener("keydown", onKey);
