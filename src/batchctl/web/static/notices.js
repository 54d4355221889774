// The banners below the header. There is at most one of each kind.

export function notify(kind, text) {
  const old = document.getElementById(`notice-${kind}`);
  if (old?.textContent === text) return;
  old?.remove();
  if (!text) return;
  const notice = Object.assign(document.createElement("p"), { id: `notice-${kind}`, textContent: text });
  document.getElementById("notices").append(notice);
}
