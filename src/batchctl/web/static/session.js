// The key of a session, without which its cookie is worthless. Unlike a cookie, storage belongs to this port alone.

const HEADER = "x-batchctl-session";
const DOWNLOAD = /\/(log|artifact)$/;

/** Takes the reply to a login, or to a logout, which has no key. */
export function keepKey(response) {
  if (response.headers.has(HEADER)) localStorage.setItem("session", response.headers.get(HEADER));
  else localStorage.removeItem("session");
}

export function keyHeader() {
  const key = localStorage.getItem("session");
  return key ? { [HEADER]: key } : {};
}

/** For a stream or a download, which can send no header. */
export function withKey(address) {
  const url = new URL(address, location.href);
  const key = localStorage.getItem("session");
  if (key && url.origin === location.origin) url.searchParams.set("session", key);
  return url.href;
}

document.addEventListener("click", ({ target }) => {
  const link = target.closest?.("a[href]");
  if (link && DOWNLOAD.test(link.pathname)) link.href = withKey(link.href);
});
