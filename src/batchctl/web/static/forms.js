// Buttons that act, and filters that apply as one types.

import { refresh } from "./live.js";
import { notify } from "./notices.js";

const TYPING_PAUSE_MS = 200;
const COMPLAINT_MS = 20_000;
const busy = new WeakSet();
let typingTimer = 0;
let complaintTimer = 0;

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if ("filter" in form.dataset) {
    event.preventDefault();
    filter(form);
  } else if (form.method === "post") {
    event.preventDefault();
    if (busy.has(form) || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
    busy.add(form);
    if (!(await post(form))) busy.delete(form);
  }
});

document.addEventListener("input", ({ target: { form } }) => {
  if (!form || !("filter" in form.dataset)) return;
  clearTimeout(typingTimer);
  typingTimer = setTimeout(filter, TYPING_PAUSE_MS, form);
});

/** Returns whether it leaves the page. */
async function post(form) {
  complain("");
  try {
    const body = new URLSearchParams(new FormData(form));
    const response = await fetch(form.action, { method: "POST", headers: { "x-batchctl-action": "1" }, body });
    if (response.headers.has("location")) {
      location.assign(response.headers.get("location"));
      return true;
    }
    if (response.ok) await refresh();
    else complain(`That did not work: ${await response.text()}`);
  } catch {
    complain("The server did not answer, so that may not have been done.");
  }
  return false;
}

function complain(text) {
  notify("action", text);
  clearTimeout(complaintTimer);
  complaintTimer = setTimeout(notify, COMPLAINT_MS, "action", "");
}

function filter(form) {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history.replaceState(null, "", query.size ? `?${query}` : location.pathname);
  refresh();
}
