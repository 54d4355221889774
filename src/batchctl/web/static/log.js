// <task-log>: follows a log, and reads on in whichever direction one scrolls. It never holds more than an excerpt,
// so the size of the log does not matter.

import { Excerpt } from "./excerpt.js";
import { LogSearch } from "./log_search.js";
import { keyHeader } from "./session.js";

const WINDOW_BYTES = 64 * 1024;
const FURTHEST_BEHIND = 4 * WINDOW_BYTES; // A follower that cannot keep up skips to the end.
const NEAR_PIXELS = 600;
const AT_BOTTOM_PIXELS = 20;
const FOLLOW_PAUSE = 0.15;
const RETRY_PAUSE = 1;
const LONGEST_WAIT = 20;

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
    if (offset) this.remember("attempt", this.dataset.pin); // After a reload, the offset must be in the same log.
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

  /** Tries again for as long as the server is down or busy. */
  async request(what, values, signal) {
    const url = `${this.dataset.url}/${what}?${new URLSearchParams({ attempt: this.dataset.pin, ...values })}`;
    for (;;) {
      try {
        const response = await fetch(url, { headers: keyHeader(), signal });
        if (response.ok) return { headers: response.headers, data: new Uint8Array(await response.arrayBuffer()) };
        if (response.status < 429) throw new Refused(await response.text());
      } catch (error) {
        if (error instanceof Refused || signal.aborted) throw error;
      }
      await sleep(RETRY_PAUSE);
    }
  }

  /** Waits until the log is larger than `size`. Returns false if it never will be. */
  async growsPast(size, signal) {
    for (;;) {
      await until(() => true, this, signal);
      // Only briefly: a browser allows a server six connections, and the page holds two already.
      const { complete } = await this.#window({ offset: size, wait: 1 }, signal);
      if (complete) return false;
      await sleep(RETRY_PAUSE / 2);
      if (this.#size > size) return true;
    }
  }

  async #window(values, signal) {
    const { headers, data } = await this.request("window", values, signal);
    const fact = (name) => Number(headers.get(`x-log-${name}`));
    signal.throwIfAborted();
    this.#size = Math.max(this.#size, fact("size"));
    return { data, start: fact("start"), end: fact("end"), dropped: fact("dropped"), complete: fact("complete") };
  }

  async #open(offset, signal) {
    const { screen } = this.parts;
    const first = await this.#window(offset === null ? {} : { offset }, signal);
    const excerpt = new Excerpt(screen, first.start, this.search.text);
    excerpt.append(first);
    screen.scrollTop = offset === null ? screen.scrollHeight : 0;
    if (offset) screen.firstChild.classList.add("found");
    await Promise.all([this.#readBack(excerpt, signal), this.#readOn(excerpt, offset === null, signal)]);
  }

  async #readBack(excerpt, signal) {
    const { screen } = this.parts;
    for (;;) {
      const isWanted = () => screen.scrollTop < NEAR_PIXELS || screen.textContent.length < WINDOW_BYTES / 4;
      await until(() => excerpt.start > 0 && isWanted(), screen, signal);
      const earlier = await this.#window({ before: excerpt.start }, signal);
      if (earlier.end === excerpt.start) excerpt.prepend(earlier);
    }
  }

  async #readOn(excerpt, isFollowing, signal) {
    const { screen } = this.parts;
    const below = () => screen.scrollHeight - screen.scrollTop - screen.clientHeight;
    let finalSize = Infinity;
    for (;;) {
      this.#describe(excerpt, isFollowing, finalSize < Infinity);
      const isSmall = excerpt.end >= this.#size && screen.textContent.length < FURTHEST_BEHIND;
      await until(() => (isSmall || below() < NEAR_PIXELS) && excerpt.end < finalSize, screen, signal);
      const offset = excerpt.end;
      const piece = await this.#window({ offset, wait: LONGEST_WAIT }, signal);
      if (piece.complete) finalSize = offset;
      if (excerpt.end !== offset) continue;
      const isAtBottom = below() < AT_BOTTOM_PIXELS;
      isFollowing &&= isAtBottom;
      if (isFollowing && this.#size - piece.end > FURTHEST_BEHIND) {
        await sleep(FOLLOW_PAUSE);
        return signal.aborted || this.show(null);
      }
      excerpt.append(piece);
      isFollowing ||= isAtBottom && piece.data.length < WINDOW_BYTES / 4 && excerpt.end >= this.#size;
      if (isFollowing) screen.scrollTop = screen.scrollHeight;
      if (excerpt.end >= this.#size && !piece.complete) await sleep(FOLLOW_PAUSE);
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
