// Buttons that act, and filters that apply as one types.

import { notify, refresh } from "./live.js";
import { keepKey, keyHeader } from "./session.js";

const TYPING_PAUSE_MS = 200;
const ERROR_MS = 20_000;
const DOUBLE_CLICK_MS = 600;
const otherTabs = new BroadcastChannel("session");
let isActing = false;
let typingTimer = 0;
let errorTimer = 0;

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if ("filter" in form.dataset) {
    event.preventDefault();
    filter(form);
  } else if (form.method === "post") {
    event.preventDefault();
    if (isActing || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
    setActing(true);
    const outcome = await post(form);
    // The button's opposite has taken its place, and the second half of a double click or tap must not hit that.
    if (outcome === "done" && form.id !== "logout") setTimeout(setActing, DOUBLE_CLICK_MS, false);
    else if (outcome !== "leaving") setActing(false);
  }
});

// A double click can be slower than that, or end on the next page.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.matches("form[method=post] button")) event.preventDefault();
});

document.addEventListener("input", ({ target: { form } }) => {
  if (!form || !("filter" in form.dataset)) return;
  clearTimeout(typingTimer);
  typingTimer = setTimeout(filter, TYPING_PAUSE_MS, form);
});

document.addEventListener("refreshed", () => setActing(isActing));
addEventListener("pageshow", () => setActing(false)); // Back can restore a page that was left by a button.
// A hidden tab has no stream, so the server cannot notify it of a logout.
otherTabs.onmessage = () => refresh();

function setActing(value) {
  isActing = value;
  for (const button of document.querySelectorAll("form[method=post] button")) button.ariaDisabled = value ? "true" : null;
}

async function post(form) {
  showError("");
  try {
    const body = new URLSearchParams(new FormData(form));
    const response = await fetch(form.action, { method: "POST", headers: { "x-batchctl-action": "1", ...keyHeader() }, body });
    if (response.headers.has("location")) {
      location.assign(response.headers.get("location"));
      return "leaving";
    }
    if (response.ok) {
      if (form.id === "login" || form.id === "logout") {
        keepKey(response);
        otherTabs.postMessage(form.id);
      }
      await refresh();
      return "done";
    }
    showError(`That did not work: ${await response.text()}`);
  } catch {
    showError("The server did not answer, so that may not have been done.");
  }
  return "failed";
}

function showError(text) {
  notify("action", text);
  clearTimeout(errorTimer);
  errorTimer = setTimeout(notify, ERROR_MS, "action", "");
}

function filter(form) {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history.replaceState(null, "", query.size ? `?${query}` : location.pathname);
  refresh();
}
