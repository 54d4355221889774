// Light or dark. This is no module, so that it runs before the first paint.

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
if (localStorage.getItem("session")) document.documentElement.dataset.resuming = ""; // It hides the login form.

addEventListener("click", (event) => {
  if (event.target.id !== "theme") return;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = (document.documentElement.dataset.theme || system) === "dark" ? "light" : "dark";
  document.documentElement.dataset.theme = other === system ? "" : other;
  localStorage.setItem("theme", document.documentElement.dataset.theme);
});
