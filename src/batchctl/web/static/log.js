// <task-log>: follows a log, and reads on in whichever direction one scrolls. It never holds more than an excerpt,
// so the size of the log does not matter.

import { Excerpt, dropPartialLine } from "./excerpt.js";
import { LogSearch } from "./log_search.js";

const WINDOW_BYTES = 64 * 1024;
const FURTHEST_BEHIND = 4 * WINDOW_BYTES; // A follower that cannot keep up skips to the end.
const FURTHEST_BACK = 64 * WINDOW_BYTES;
const NEAR_PIXELS = 600;
const AT_BOTTOM_PIXELS = 20;
const FOLLOW_PAUSE = 0.15;
const RETRY_PAUSE = 1;

const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

class Refused extends Error {}

class TaskLog extends HTMLElement {
  #reading = new AbortController();
  #size = 0;

  connectedCallback() {
    this.parts = Object.fromEntries([...this.querySelectorAll("[data-part]")].map((part) => [part.dataset.part, part]));
    this.search = new LogSearch(this);
    this.parts.start.onclick = () => this.show(0);
    this.parts.end.onclick = () => this.show(null);
    const offset = new URLSearchParams(location.search).get("at") ?? "";
    this.show(/^\d{1,15}$/.test(offset) ? Number(offset) : null);
  }

  disconnectedCallback() {
    this.#reading.abort();
    this.search.stop();
  }

  /** Opens the log at a byte, or with null at its end. */
  show(offset) {
    this.remember("at", offset);
    this.#reading.abort();
    this.#reading = new AbortController();
    this.#open(offset, this.#reading.signal).catch((error) => {
      if (error.name !== "AbortError") this.parts.status.textContent = error.message;
    });
  }

  remember(name, value) {
    const url = new URL(location.href);
    if (value === null) url.searchParams.delete(name);
    else url.searchParams.set(name, value);
    if (url.href !== location.href) history.replaceState(null, "", url);
  }

  /** Tries again for as long as the server is away. */
  async ask(what, values, signal) {
    const url = `${this.dataset.url}/${what}?${new URLSearchParams({ attempt: this.dataset.attempt, ...values })}`;
    for (;;) {
      try {
        const response = await fetch(url, { signal });
        if (response.ok) return { headers: response.headers, data: new Uint8Array(await response.arrayBuffer()) };
        if (response.status < 429) throw new Refused(await response.text());
      } catch (error) {
        if (error instanceof Refused || signal.aborted) throw error;
      }
      await sleep(RETRY_PAUSE);
    }
  }

  async #window(values, signal) {
    const { headers, data } = await this.ask("window", values, signal);
    const [offset, dropped, size, ended] = ["offset", "dropped", "size", "ended"].map((name) => Number(headers.get(`x-log-${name}`)));
    signal.throwIfAborted();
    this.#size = size;
    return { data, offset, dropped, ended };
  }

  async #open(offset, signal) {
    const { screen } = this.parts;
    const first = await this.#window(offset === null ? {} : { offset }, signal);
    if (offset === null) dropPartialLine(first);
    const excerpt = new Excerpt(screen, first.offset - first.dropped, this.search.text);
    excerpt.append(first);
    screen.scrollTop = offset === null ? screen.scrollHeight : 0;
    if (offset) screen.firstChild.classList.add("found");
    await Promise.all([this.#readBack(excerpt, signal), this.#readOn(excerpt, offset === null, signal)]);
  }

  async #readBack(excerpt, signal) {
    const { screen } = this.parts;
    for (;;) {
      await until(() => excerpt.start > 0 && screen.scrollTop < NEAR_PIXELS && this.#isWorthReadingBack(excerpt), screen, signal);
      const end = excerpt.start;
      const start = Math.max(end - WINDOW_BYTES, 0);
      const pieces = [];
      for (let offset = start; offset < end; ) {
        const piece = await this.#window({ offset, length: end - offset }, signal);
        if (!piece.data.length && !piece.dropped) return;
        piece.data = piece.data.subarray(0, Math.max(end - piece.offset, 0));
        offset = piece.offset + piece.data.length;
        pieces.push(piece);
      }
      if (excerpt.start === end) excerpt.prepend(pieces);
    }
  }

  /** A progress bar can be a gigabyte that shows as one line, and so never fills the screen. */
  #isWorthReadingBack(excerpt) {
    const { screen } = this.parts;
    return screen.scrollHeight > screen.clientHeight + 2 * NEAR_PIXELS || excerpt.end - excerpt.start < FURTHEST_BACK;
  }

  async #readOn(excerpt, isFollowing, signal) {
    const { screen } = this.parts;
    const below = () => screen.scrollHeight - screen.scrollTop - screen.clientHeight;
    let finalSize = Infinity;
    for (;;) {
      this.#describe(excerpt, isFollowing, finalSize < Infinity);
      const hasRoom = excerpt.end >= this.#size && excerpt.end - excerpt.start < FURTHEST_BEHIND;
      await until(() => (hasRoom || below() < NEAR_PIXELS) && excerpt.end < finalSize, screen, signal);
      const offset = excerpt.end;
      const piece = await this.#window({ offset, wait: 1 }, signal);
      if (piece.ended) finalSize = offset;
      if (excerpt.end !== offset) continue;
      const isAtBottom = below() < AT_BOTTOM_PIXELS;
      isFollowing &&= isAtBottom;
      if (isFollowing && this.#size - offset > FURTHEST_BEHIND) {
        await sleep(FOLLOW_PAUSE);
        return signal.aborted || this.show(null);
      }
      excerpt.append(piece);
      isFollowing ||= isAtBottom && piece.data.length < WINDOW_BYTES / 4 && excerpt.end >= this.#size;
      if (isFollowing) screen.scrollTop = screen.scrollHeight;
      if (excerpt.end >= this.#size && !piece.ended) await sleep(FOLLOW_PAUSE);
    }
  }

  #describe(excerpt, isFollowing, hasEnded) {
    const isAtEnd = isFollowing || excerpt.end >= this.#size;
    const place = isAtEnd ? (hasEnded ? "complete" : "following") : `at ${Math.floor((100 * excerpt.start) / this.#size)}%`;
    this.parts.status.textContent = `${size(this.#size)}, ${place}`;
    this.parts.screen.dataset.empty = this.#size ? "" : hasEnded ? "The task wrote nothing." : "Nothing has been written yet.";
  }
}

/** Waits until the page is visible and `condition` holds, which only scrolling can bring about. */
async function until(condition, screen, signal) {
  while (!signal.aborted && (document.hidden || !condition())) {
    const woken = new AbortController();
    await new Promise((resolve) => {
      for (const [source, kind] of [[screen, "scroll"], [document, "visibilitychange"], [signal, "abort"]]) {
        source.addEventListener(kind, resolve, { signal: woken.signal });
      }
    });
    woken.abort();
  }
  signal.throwIfAborted();
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${Number((bytes / 1024 ** power).toFixed(1))}${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

customElements.define("task-log", TaskLog);
