// Keeps the page up to date. The server says when something has changed, and the page then fetches itself again.

import { setTimes, tick } from "./clock.js";
import { morph } from "./morph.js";
import { keyHeader, withKey } from "./session.js";

const LEAST_PAUSE_MS = 1000;
const PAUSE_PER_FETCH = 5; // A page that is slow to make is asked for less often.
const RECONNECT_MS = 1000;
const SILENCE_MS = 25_000; // The server sends something every ten seconds.

let stream = null;
let streamTimer = 0;
let refreshTimer = 0;
let cooldownUntil = 0;
let fetching = null;
let isDue = false;
let isConnected = true;
let isPinned = false;

/** Fetches the page at once, in place of any fetch that is under way. */
export async function refresh() {
  clearTimeout(refreshTimer);
  fetching?.abort();
  const mine = (fetching = new AbortController());
  const start = performance.now();
  refreshTimer = 0;
  isDue = false;
  try {
    const response = await fetch(pinnedUrl(), { headers: { accept: "text/html", ...keyHeader() }, signal: mine.signal });
    if (response.headers.has("content-disposition")) {
      mine.abort();
      return location.replace(withKey(location.href));
    }
    if (response.redirected) return location.replace(response.url); // From /login, once logged in.
    show(new DOMParser().parseFromString(await response.text(), "text/html"), response.status);
    delete document.documentElement.dataset.resuming;
  } catch {
    if (mine.signal.aborted) return;
    reconnect();
  }
  fetching = null;
  cooldownUntil = performance.now() + Math.max(LEAST_PAUSE_MS, PAUSE_PER_FETCH * (performance.now() - start));
  if (isDue) refreshSoon();
}

/** Shows a banner below the header, in place of the last one of its kind. Empty text only removes that. */
export function notify(kind, text) {
  const old = document.getElementById(`notice-${kind}`);
  if (old?.textContent === text) return;
  old?.remove();
  if (!text) return;
  const notice = Object.assign(document.createElement("p"), { id: `notice-${kind}`, textContent: text });
  document.getElementById("notices").append(notice);
}

/** `data-pin` keeps what is being read in its place: a log stays with its attempt, and a list that is scrolled down
 * gets no new rows at its top. */
function pinnedUrl() {
  const url = new URL(location.href);
  const pinned = document.querySelector("task-log[data-pin]") ?? scrolledList();
  if (pinned) url.searchParams.set("pin", pinned.dataset.pin);
  isPinned = Boolean(scrolledList());
  return url;
}

function scrolledList() {
  const list = document.querySelector("div[data-pin]");
  return list?.getBoundingClientRect().top < 0 ? list : null;
}

function refreshSoon() {
  isDue = true;
  if (!fetching && !refreshTimer && !document.hidden) refreshTimer = setTimeout(refresh, cooldownUntil - performance.now());
}

function show(page, status) {
  const { static: assets, changes } = page.body.dataset;
  if (!assets || status === 503) throw new Error("the server is unreachable"); // A proxy may answer in its place.
  if (assets !== document.body.dataset.static) return location.reload(); // It has been upgraded.
  const hasMoved = changes !== document.body.dataset.changes;
  setTimes(page);
  document.title = page.title;
  morph(document.body, page.body);
  document.dispatchEvent(new Event("refreshed"));
  isDue ||= "behind" in document.body.dataset;
  if (hasMoved) connect();
}

/** A hidden page holds no stream: a browser allows a server only six connections. */
function connect() {
  disconnect();
  if (!document.body.dataset.changes) return showConnection("");
  if (document.hidden) return;
  stream = new EventSource(withKey(document.body.dataset.changes));
  streamTimer = setTimeout(reconnect, SILENCE_MS);
  stream.onmessage = ({ data }) => {
    clearTimeout(streamTimer);
    streamTimer = setTimeout(reconnect, SILENCE_MS);
    showConnection("live");
    if (data === "changed" || document.querySelector("[data-elapsed], [data-moves-with-time]")) refreshSoon();
  };
  stream.onerror = () => {
    reconnect();
    refresh(); // EventSource does not say why it failed. After a logout or a revoked token, the page does.
  };
}

function disconnect() {
  clearTimeout(streamTimer);
  stream?.close();
}

function reconnect() {
  disconnect();
  showConnection("disconnected");
  streamTimer = setTimeout(connect, RECONNECT_MS);
}

function showConnection(state) {
  isConnected = state !== "disconnected";
  Object.assign(document.getElementById("connection"), { className: state, textContent: state });
  notify("connection", isConnected ? "" : "Disconnected from the server. This page is out of date, and will catch up by itself.");
}

setTimes(document);
setInterval(() => isConnected && tick(document), 1000);
document.addEventListener("visibilitychange", connect);
document.addEventListener("scroll", () => isPinned && !scrolledList() && refreshSoon());
addEventListener("pagehide", disconnect);
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  refresh(); // Back has restored the page as it was, perhaps from before a logout.
  connect();
});
connect();
// A browser cannot send the session's key when it loads a page, so it has got the login page in this one's place.
if (document.getElementById("login") && "resuming" in document.documentElement.dataset) await refresh();
delete document.documentElement.dataset.resuming;
