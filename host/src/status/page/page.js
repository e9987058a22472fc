// Draws /api/status. The broker's text only ever becomes text nodes, so a client's name cannot be markup.

const REFRESH_MS = 2000;
const PATIENCE_MS = 8000;
const MOST_CARDS = 20;
const MOST_SITES = 500;
/** A queue whose oldest message is younger than this many seconds is keeping up. */
const PROMPT = 5;

// Words

const number = (value) => value.toLocaleString("en-US", { maximumFractionDigits: value < 100 ? 1 : 0 });
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const maybe = (value, format) => (value === null ? "–" : format(value));

function duration(time) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const at = units.findIndex(([size]) => time >= size);
  if (at < 0 || at === units.length - 1) return `${Math.floor(time)} s`;
  const [[large, largeName], [small, smallName]] = units.slice(at);
  return `${Math.floor(time / large)} ${largeName} ${Math.floor((time % large) / small)} ${smallName}`;
}

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${number(count / 1024 ** power)}\u00A0${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// Elements

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child));
  return element;
}

const html = (tag, kind, ...children) => fill(document.createElement(tag), kind ? { class: kind } : {}, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
/** Characters that cannot be seen are spelt out, so that one name cannot pass for another. */
const spelt = (text) => text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (it) => `\\u{${it.codePointAt(0).toString(16)}}`);
const prose = (text) => html("bdi", "", spelt(text));
const code = (text) => html("code", "", text);
const pill = (tone, text) => html("span", `pill ${tone}`, text);
const note = (text) => html("p", "note", text);

/** A name keeps to one line. If that is too short it loses its middle, as similar names often differ only at the end. */
function name(text) {
  const letters = [...spelt(text)];
  const parts = letters.length > 16 ? [letters.slice(0, -6), letters.slice(-6)] : [letters];
  const spans = parts.map((part) => html("span", "", part.join("")));
  return fill(document.createElement("bdi"), { class: "name", title: letters.join("") }, spans);
}

/** Makes `old` equal to `fresh` with few changes, so that selections and scrolling outlive a refresh. */
function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const key of old.getAttributeNames()) if (!fresh.hasAttribute(key)) old.removeAttribute(key);
  for (const attribute of fresh.attributes) old.setAttribute(attribute.name, attribute.value);
  const [had, has] = [[...old.childNodes], [...fresh.childNodes]];
  has.forEach((child, at) => (had[at] ? patch(had[at], child) : old.append(child)));
  had.slice(has.length).forEach((child) => child.remove());
}

/** Each fact is a label, a value and perhaps a remark. */
function facts(...list) {
  const fact = ([label, value, remark]) =>
    html("div", "", html("dt", "", label), html("dd", "", value, remark && html("small", "", remark)));
  return html("dl", "", list.filter((item) => item).map(fact));
}

/** Each column is a heading and a function from an item to its cell. An item's `remark` gets a line below it. */
function table(items, columns, remark = () => null) {
  const row = (tag, cell) => html("tr", "", columns.map((column) => html(tag, "", cell(column))));
  const below = (content) =>
    content && html("tr", "remark", fill(document.createElement("td"), { colspan: columns.length }, [html("small", "", content)]));
  const rows = items.flatMap((item) => [row("td", ([, cell]) => cell(item)), below(remark(item))]);
  return html("div", "scroll", html("table", "", row("th", ([heading]) => heading), rows));
}

const unlisted = ({ total, list }, order) =>
  total > list.length && note(`${number(list.length)} of ${number(total)} are shown${order}.`);

/** The text that the figures were searched for. */
let search = "";

/** Says how much of a listing is shown: of all that there is, or of what the search has found. */
const unshown = ({ total, found, list }, order) => unlisted({ total: search ? found : total, list }, order);
const section = (heading, remark, ...content) =>
  html("section", "", html("h2", "", heading, " ", html("small", "", remark)), ...content);

// Plots

/** The seconds of uptime that every plot covers, so that they line up. */
let span = { from: 0, to: 1 };

/** `column` picks the rate (1) or the backlog (2) from each point of the history. */
function plot(label, history, column, latest) {
  const points = [...history.map((point) => [point[0], point[column]]), [span.to, latest ?? 0]];
  const peak = Math.max(...points.map(([, value]) => value));
  const x = (time) => (100 * Math.max(0, time - span.from)) / (span.to - span.from);
  // The scale has a minimum, so that a handful of messages does not fill the plot.
  const y = (value) => 100 - (92 * value) / Math.max(peak, column === 1 ? 1 : 20);
  const line = points.map(([time, value]) => `${x(time).toFixed(2)},${y(value).toFixed(1)}`);
  const area = [`${x(points[0][0])},100`, ...line, "100,100"];
  const picture = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label };
  return html("figure", column === 1 ? "first" : "second",
    html("figcaption", "", html("span", "", label), html("span", "", `peak ${number(peak)}`)),
    svg("svg", picture, svg("polygon", { points: area.join(" ") }), svg("polyline", { points: line.join(" ") })));
}

const queuePlots = (queue) =>
  html("div", "plots",
    plot("Out/s", queue.history, 1, queue.per_second),
    plot("Waiting", queue.history, 2, queue.backlog.messages));

// Sections

function problemItem({ severity, text, command }) {
  return html("li", severity, command ? [text.slice(0, -command.length), code(command)] : text);
}

/** During a search the problems are only counted, which leaves the first screen to what was found. */
function verdict({ total, list }, standby) {
  if (total === 0) return html("section", "verdict good", html("strong", "", standby ? "A standby, ready to take over" : "No problems"));
  return html("section", `verdict ${list[0].severity}`,
    html("strong", "", counted(total, "problem")),
    !search && [html("ul", "", list.map(problemItem)), unlisted({ total, list }, ", the worst first")]);
}

function overview({ received, sent, queued, waiting, clients, memory, store, standby }) {
  const sync = store?.syncs ? `sync ${number(store.last_sync_seconds * 1000)} ms` : "no sync yet";
  return html("section", "card",
    facts(
      ["In", `${number(received.per_second)}/s`, `${number(received.messages)} in all`],
      ["Out", `${number(sent.per_second)}/s`, `${number(sent.messages)} in all`],
      ["Waiting", number(queued.messages), bytes(queued.bytes)],
      waiting.publishers > 0 && ["Held up", counted(waiting.publishers, "publisher"), counted(waiting.messages, "message")],
      ["Clients", number(clients.connected), `${number(clients.total - clients.connected)} offline`],
      ["Memory", bytes(memory.bytes), `of ${bytes(memory.limit_bytes)}`],
      store ? ["Store", bytes(store.bytes), store.writable ? sync : "cannot be written"] : ["Store", standby ? "standby" : "none"]),
    html("div", "plots",
      plot("In/s", received.history, 1, received.per_second),
      plot("Out/s", sent.history, 1, sent.per_second),
      plot("Waiting", received.history, 2, queued.messages)),
    html("small", "", `Plots show the last ${duration(span.to - span.from)}.`));
}

/** `obstacle` says why nothing can leave the queue, if that is so. */
function queueFacts({ backlog, per_second, delivered, waiting_publishers }, obstacle) {
  const isFresh = backlog.messages === 0 || (backlog.oldest_seconds ?? Infinity) < PROMPT;
  const outlook = () => {
    if (!obstacle && per_second > 0 && isFresh) return ["–", "keeping up"];
    if (backlog.messages === 0) return ["–", "empty"];
    if (obstacle) return ["–", obstacle];
    if (backlog.drain_seconds !== null) return [duration(backlog.drain_seconds), "at this pace"];
    return ["–", per_second === null ? "measuring" : "not shrinking"];
  };
  return [
    ["Waiting", number(backlog.messages), `${bytes(backlog.bytes)} of ${bytes(backlog.limit_bytes)}`],
    ["Oldest", maybe(backlog.oldest_seconds, duration)],
    ["Drains in", ...outlook()],
    ["Out", maybe(per_second, (rate) => `${number(rate)}/s`), `${number(delivered)} in all`],
    waiting_publishers > 0 && ["Held up", counted(waiting_publishers, "publisher"), "until there is room"],
  ];
}

const BRIDGE_STATES = {
  connected: ["good", "Up"],
  connecting: ["warning", "Dialling"],
  waiting: ["critical", "Down"],
  idle: ["quiet", "Idle"],
  stopped: ["critical", "Stopped"],
  removed: ["warning", "Removed"],
};

const LANE_COLUMNS = [
  ["Lane", (lane) => (lane.name === "" ? "(the bridge's own)" : name(lane.name))],
  ["Priority", (lane) => String(lane.priority)],
  ["Waiting", (lane) => number(lane.backlog.messages)],
  ["Oldest", (lane) => maybe(lane.backlog.oldest_seconds, duration)],
  ["Sent", (lane) => number(lane.delivered)],
  ["Dropped", (lane) => number(lane.dropped)],
];

const PARKED_COLUMNS = [
  ["Parked topic", (parked) => name(parked.topic)],
  ["Waiting", (parked) => number(parked.messages)],
  ["Since", (parked) => duration(parked.since_seconds)],
  ["Next try", (parked) => (parked.next_attempt_seconds === null ? "now" : duration(parked.next_attempt_seconds))],
];

function bridgeState({ state, since_seconds, unanswered_seconds }) {
  const [[tone, word], since] = [BRIDGE_STATES[state], duration(since_seconds)];
  if (state === "connecting") return [unanswered_seconds === null ? tone : "critical", `${word}, down for ${since}`];
  if (unanswered_seconds !== null) return ["critical", `No answer for ${duration(unanswered_seconds)}`];
  return [tone, `${word} for ${since}`];
}

function bridgeCard(bridge) {
  const { parked, limit_per_second: limit } = bridge;
  const link = [bridge.address, bridge.protocol && `MQTT ${bridge.protocol}`, bridge.compressed && "compressed"]
    .filter((part) => part).join(" · ");
  const [tone, state] = bridgeState(bridge);
  const obstacle = tone === "good" ? null : bridge.state === "connected" ? "no answer" : "no link";
  const retry = bridge.next_attempt_seconds === null ? "" : ` Next attempt in ${duration(bridge.next_attempt_seconds)}.`;
  const links = bridge.links > 1 ? ` The link has come up ${number(bridge.links)} times.` : "";
  return html("article", `card ${bridge.severity ?? ""}`,
    html("div", "title", html("h3", "", name(bridge.name)), html("small", "", link), pill(tone, state)),
    bridge.last_error && html("p", "error",
      `Last error, ${duration(bridge.last_error_age_seconds)} ago: `, prose(bridge.last_error), ".", retry, links),
    facts(...queueFacts(bridge, obstacle), ["Sent", bytes(bridge.sent_bytes), `${bytes(bridge.received_bytes)} received`],
      limit !== null && ["Throttled to", `${number(limit)}/s`, "by the remote broker"]),
    queuePlots(bridge),
    bridge.lanes.length > 0 && table(bridge.lanes, LANE_COLUMNS),
    parked.list.length > 0 && table(parked.list, PARKED_COLUMNS, (topic) => topic.reason),
    unlisted(parked, ", those with the most messages first"));
}

const MEMBER_TONES = { ready: "good", full: "first", stuck: "critical", offline: "quiet" };
const MEMBER_COLUMNS = [
  ["Member", (member) => name(member.client_id)],
  ["State", (member) => pill(MEMBER_TONES[member.state], member.state)],
  ["Window", (member) => maybe(member.window, (window) => `${member.in_flight}/${window}`)],
  ["Silent", (member) => maybe(member.silent_seconds, duration)],
  ["Out/s", (member) => maybe(member.per_second, number)],
];

function groupCard(group) {
  const { members } = group;
  const found = members.list.filter((member) => search && member.client_id.toLowerCase().includes(search.toLowerCase()));
  const listed = found.length > 0 ? found : members.list;
  const tone = members.online > 0 ? "good" : group.severity ?? "quiet";
  const manning = members.total > 0 ? `${number(members.online)} of ${number(members.total)} online` : "No members";
  return html("article", `card ${group.severity ?? ""}`,
    html("div", "title", html("h3", "", name(group.name)), html("small", "", name(group.filter)), pill(tone, manning)),
    facts(...queueFacts(group, members.online === 0 && "no member online"),
      group.retrying > 0 && ["Retrying", counted(group.retrying, "job"), "after failures"]),
    queuePlots(group),
    listed.length > 0 && table(listed, MEMBER_COLUMNS),
    unlisted({ total: members.total, list: listed }, found.length > 0 ? "" : ", the longest silent first"),
    !group.holds_dead_letters && html("small", "",
      `Since the start: ${number(group.redeliveries)} redelivered, ${number(group.dead_letters)} given up as dead letters.`));
}

function cards(heading, remark, listing, items, card) {
  return items.length > 0 &&
    section(heading, remark, html("div", "cards", items.map(card)), unshown(listing, ", those with problems first"));
}

const SITE_TONES = { up: "good", idle: "quiet", down: "critical" };
/** A figure from a site's last report. */
const reported = (figure) => ({ report }) => (report ? html("span", report.stale ? "old" : "", figure(report)) : "–");
const SITE_COLUMNS = [
  ["Site", (site) => name(site.client_id)],
  ["Link", (site) => pill(SITE_TONES[site.state], `${site.state} ${duration(site.since_seconds)}`)],
  ["Waiting", reported((report) => `${number(report.backlog_messages)}${report.stale ? " (stale)" : ""}`)],
  ["In/s", (site) => maybe(site.per_second, number)],
  ["Oldest", reported((report) => maybe(report.oldest_seconds, duration))],
  ["Reported", reported((report) => `${duration(report.age_seconds)} ago`)],
  ["User", (site) => maybe(site.username, name)],
  ["Address", (site) => site.address],
];

function siteRemark({ cause, report }) {
  const { total = 0, list = [] } = report?.problems ?? {};
  const lines = list.map(({ severity, text }) =>
    html("span", report.stale ? "old" : `error ${severity}`, report.stale && "Stale: ", prose(text)));
  if (cause) lines.unshift(html("span", "error critical", "Down: ", prose(cause), "."));
  if (total > list.length) lines.push(html("span", "", `Not reported in full: ${counted(total - list.length, "problem")}.`));
  return lines.length > 0 && lines;
}

function siteSection(sites) {
  if (search ? sites.found === 0 : sites.total === 0) return null;
  const idle = sites.total - sites.up - sites.down;
  const counts = [`${number(sites.up)} of ${number(sites.total)} up`, sites.down && `${number(sites.down)} down`, idle && `${number(idle)} idle`];
  return section("Sites", counts.filter((part) => part).join(", "),
    sites.list.length > 0
      ? [html("div", "card", table(sites.list, SITE_COLUMNS, siteRemark)), unshown(sites, ", those with problems first")]
      : note("The ACL does not let you list them."),
    sites.list.some((site) => site.cause) && html("p", "note", "To forget a site that is retired: ", code("hikyaku client delete ID")));
}

const DEAD_LETTER_COLUMNS = [
  ["Recent topic", (letter) => name(letter.topic)],
  ["Source", (letter) => name(letter.source)],
  ["Given up", (letter) => `${duration(letter.age_seconds)} ago`],
];

function deadLetterSection({ dead_letters: made, dead_letters_waiting: waiting, recent_dead_letters: recent }) {
  if (recent.length === 0 && (search || !waiting)) return null;
  const commands = new Set(recent.map((letter) => letter.command ?? "hikyaku dead replay"));
  const replay = commands.size > 0 ? [...commands] : ["hikyaku dead replay"];
  return section("Dead letters", `${number(waiting)} waiting, ${number(made)} made since the start`,
    html("div", `card ${waiting > 0 ? "warning" : ""}`,
      recent.length > 0 && table(recent, DEAD_LETTER_COLUMNS, (letter) => letter.reason),
      waiting > 0
        ? [html("p", "", "To put them back: ", replay.flatMap((command) => [code(command), " "])),
          html("p", "", "To see them all: ", code("hikyaku dead list"))]
        : html("p", "", "None is waiting, so there is nothing to put back.")));
}

const CLIENT_COLUMNS = [
  ["Client", (client) => name(client.client_id)],
  ["State", (client) => (client.online ? pill("good", "online") : pill("quiet", "offline"))],
  ["Waiting", (client) => number(client.backlog.messages)],
  ["In flight", (client) => number(client.in_flight)],
  ["Idle", (client) => duration(client.idle_seconds)],
  ["Filters", (client) => number(client.subscriptions)],
  ["User", (client) => maybe(client.username, name)],
  ["Address", (client) => client.address ?? "–"],
  ["MQTT", (client) => client.protocol ?? "–"],
];

function clientSection(clients) {
  const remark = `${number(clients.connected)} of ${number(clients.total)} online, ${number(clients.refused)} turned away`;
  if (search && !clients.list?.length) return null;
  const rest = () => (search ? clients.list.length >= 100 && note("The 100 with the longest backlogs are shown.")
    : unlisted(clients, ", the longest backlogs first"));
  return section("Clients", remark,
    clients.list?.length > 0 && html("div", "card", table(clients.list, CLIENT_COLUMNS)),
    clients.list ? rest() : note("The ACL does not let you list them."));
}

function lossSection({ dropped, refused }) {
  const byCause = (verb, causes) =>
    Object.entries(causes)
      .filter(([, count]) => count > 0)
      .map(([cause, count]) => [`${verb}: ${cause.replaceAll("_", " ")}`, number(count)]);
  const list = [...byCause("Refused", refused), ...byCause("Dropped", dropped)];
  return section("Refused and dropped", list.length > 0 ? "since the start" : "nothing since the start",
    list.length > 0 && html("div", "card", facts(...list)));
}

function draw(status) {
  const { bridges, groups, problems, uptime_seconds: now } = status;
  span = { from: Math.min(status.received.history[0]?.[0] ?? 0, now - 1), to: now };
  // Dead letters have a section of their own, so their group needs a card only to show who reads them.
  const inUse = groups.list.filter((group) => !group.holds_dead_letters || group.members.total > 0);
  const listings = [
    cards("Bridges", `${number(bridges.connected)} of ${number(bridges.total)} up`, bridges, bridges.list, bridgeCard),
    siteSection(status.sites),
    cards("Groups", "shared subscriptions", groups, inUse, groupCard),
    deadLetterSection(status),
    clientSection(status.clients),
  ].filter((listing) => listing);
  const nothing = listings.length === 0 && html("p", "verdict quiet", "Nothing matches “", prose(search), "”.");
  const content = search ? [nothing, ...listings] : [overview(status), ...listings, lossSection(status)];
  patch(document.getElementById("main"), fill(document.createElement("main"), { id: "main" }, [verdict(problems, status.standby), content]));
  document.getElementById("about").textContent = `${location.host} · version ${status.version} · up ${duration(now)}`;
  document.title = `${problems.total > 0 ? `(${problems.total}) ` : ""}Hikyaku · ${location.host}`;
}

// Refreshing

const [find, silence] = ["find", "silence"].map((id) => document.getElementById(id));
let heardAt = null;

async function fetchStatus(text) {
  // Built from its parts, as a browser will not fetch relative to an address with a password in it.
  const url = new URL("api/status", location.origin + location.pathname);
  url.search = new URLSearchParams({ find: text, limit: MOST_CARDS, sites: MOST_SITES, history: true });
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => {
    throw new Error("The broker cannot be reached.");
  });
  if (!response.ok) throw new Error(`${response.status}: ${await response.text()}`);
  return response.json();
}

/** Old figures must never pass for current ones. */
function showSilence(error) {
  const age = heardAt ? ` The figures below are from ${heardAt.toLocaleString()}.` : "";
  silence.textContent = `${error.message}${age} Trying again.`;
  document.getElementById("main").className = "stale";
  document.title = `(no answer) Hikyaku · ${location.host}`;
}

let [timer, isBusy] = [0, false];

async function refresh() {
  if (isBusy) return;
  clearTimeout(timer);
  isBusy = true;
  const asked = find.value;
  try {
    const status = await fetchStatus(asked.trim());
    search = asked.trim();
    draw(status);
    [heardAt, silence.hidden] = [new Date(), true];
  } catch (error) {
    showSilence(error);
    silence.hidden = false;
  }
  isBusy = false;
  timer = setTimeout(refresh, asked === find.value ? REFRESH_MS : 0);
}

find.addEventListener("input", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
