// Loads the other scripts, and adds the keyboard shortcuts and the start position of a pipeline's graph.

import "./forms.js";
import "./live.js";
import "./log.js";

// `/` goes to the search field. The map of tasks is one stop for Tab, and the arrow keys move in it.

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const next = event.target.matches(".map a") ? tileAfter(event.target, event.key) : null;
  const search = event.key === "/" && !event.target.matches("input") ? document.querySelector("[type=search]") : null;
  if (next || search) {
    event.preventDefault();
    (next ?? search).focus();
  }
});

for (const kind of ["focusin", "mouseover"]) {
  document.addEventListener(kind, ({ target }) => {
    if (target.matches?.(".map a")) document.getElementById("map-caption").textContent = target.title;
  });
}

function tileAfter(tile, key) {
  const tiles = [...tile.parentElement.children];
  const columns = tiles.filter((other) => other.offsetTop === tiles[0].offsetTop).length;
  const at = tiles.indexOf(tile);
  const moves = { ArrowLeft: at - 1, ArrowRight: at + 1, ArrowUp: at - columns, ArrowDown: at + columns };
  return tiles[{ ...moves, Home: 0, End: tiles.length - 1 }[key]];
}

// Scrolls a pipeline's graph, and not the page, to the job whose page it is. live.js has put that page in place.
const graph = document.getElementById("graph");
const own = graph?.querySelector("[aria-current]");
if (own) {
  const [outer, inner] = [graph, own].map((element) => element.getBoundingClientRect());
  graph.scrollBy(inner.x - outer.x - (outer.width - inner.width) / 2, inner.y - outer.y - (outer.height - inner.height) / 2);
}
