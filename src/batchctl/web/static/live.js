// Keeps the page up to date. The server says when something has changed, and the page then fetches itself again.

import { setTimes, tick } from "./clock.js";
import { morph } from "./morph.js";
import { notify } from "./notices.js";

const LEAST_PAUSE_MS = 1000;
const PAUSE_PER_FETCH = 5; // A page that is slow to make is asked for less often.
const RECONNECT_MS = 1000;
const SILENCE_MS = 25_000; // The server sends something every ten seconds.

let stream = null;
let streamTimer = 0;
let refreshTimer = 0;
let restedAt = 0;
let fetching = null;
let isDue = false;
let isConnected = true;

/** Fetches the page at once, in place of any fetch that is under way. */
export async function refresh() {
  clearTimeout(refreshTimer);
  fetching?.abort();
  const mine = (fetching = new AbortController());
  const start = performance.now();
  refreshTimer = 0;
  isDue = false;
  try {
    const response = await fetch(location.href, { headers: { accept: "text/html" }, signal: mine.signal });
    show(new DOMParser().parseFromString(await response.text(), "text/html"), response.status);
  } catch {
    if (mine.signal.aborted) return;
    lose();
  }
  fetching = null;
  restedAt = performance.now() + Math.max(LEAST_PAUSE_MS, PAUSE_PER_FETCH * (performance.now() - start));
  if (isDue) refreshSoon();
}

function refreshSoon() {
  isDue = true;
  if (!fetching && !refreshTimer && !document.hidden) refreshTimer = setTimeout(refresh, restedAt - performance.now());
}

function show(page, status) {
  const { static: assets, changes } = page.body.dataset;
  if (!assets || status === 503) throw new Error("the server is away"); // A proxy may answer in its place.
  if (assets !== document.body.dataset.static) return location.reload(); // It has been upgraded.
  const hasMoved = changes !== document.body.dataset.changes;
  setTimes(page);
  document.title = page.title;
  morph(document.body, page.body);
  isDue ||= "behind" in document.body.dataset;
  if (hasMoved) connect();
}

/** A hidden page holds no stream: a browser allows a server only six connections. */
function connect() {
  disconnect();
  if (!document.body.dataset.changes) return showConnection("");
  if (document.hidden) return;
  stream = new EventSource(document.body.dataset.changes);
  streamTimer = setTimeout(lose, SILENCE_MS);
  stream.onmessage = ({ data }) => {
    clearTimeout(streamTimer);
    streamTimer = setTimeout(lose, SILENCE_MS);
    showConnection("live");
    if (data === "changed" || document.querySelector("[data-elapsed], [data-moves-with-time]")) refreshSoon();
  };
  stream.onerror = () => {
    lose();
    refresh(); // A stream cannot tell why it failed. If the token was revoked, the page will.
  };
}

function disconnect() {
  clearTimeout(streamTimer);
  stream?.close();
}

function lose() {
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
connect();
