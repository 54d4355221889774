// Scrolls a pipeline's graph, and not the page, to the job whose page it is.

const graph = document.getElementById("graph");
const own = graph?.querySelector("[aria-current]");
if (own) {
  const [outer, inner] = [graph, own].map((element) => element.getBoundingClientRect());
  graph.scrollBy(inner.x - outer.x - (outer.width - inner.width) / 2, inner.y - outer.y - (outer.height - inner.height) / 2);
}
