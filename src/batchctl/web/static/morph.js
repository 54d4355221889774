// Makes a part of the page equal to a fresh one by changing only what differs, so that focus, selection, scrolling
// and typed text survive. Elements are matched by id, or else by order. One with `data-keep` belongs to a script.

export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (!old.hasAttribute("data-keep") && !old.isEqualNode(fresh)) {
    morphAttributes(old, fresh);
    morphChildren(old, fresh);
  }
}

function morphAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}

function morphChildren(old, fresh) {
  const wanted = new Set([...fresh.children].map((child) => child.id));
  const byId = new Map();
  for (const child of [...old.children].filter((child) => child.id)) {
    if (wanted.has(child.id)) byId.set(child.id, child);
    else child.remove();
  }
  let next = old.firstChild;
  const dropNext = () => {
    const dropped = next;
    next = next.nextSibling;
    dropped.remove();
  };
  for (const child of [...fresh.childNodes]) {
    const known = byId.get(child.id);
    // Moving an element would lose its state, so what stands in its way goes instead.
    while (known && next && !next.id) dropNext();
    if (next && (known ? next === known : !child.id && !next.id && next.nodeName === child.nodeName)) {
      morph(next, child);
      next = next.nextSibling;
    } else {
      old.insertBefore(known ?? child, next);
      if (known) morph(known, child);
    }
  }
  while (next) dropNext();
}
