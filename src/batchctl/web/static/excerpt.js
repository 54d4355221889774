// The stretch of a log that is on the screen. It grows at either end, and sheds blocks at the other to stay small.

import { render } from "./terminal.js";

const MOST_CHARACTERS = 384 * 1024;
const MOST_BLOCKS = 500;
const BLOCK_BYTES = 16 * 1024;
const LONGEST_LINE = 32 * 1024;
const [NEWLINE, RETURN] = [10, 13];
const decoder = new TextDecoder();
const startsCharacter = (byte) => byte >> 6 !== 2;

export class Excerpt {
  #screen;
  #marked;
  #blocks = []; // of { start, style, element }, where `style` is the one in force at its start
  #unfinished = new Uint8Array(); // the last line, which is drawn anew until it ends
  #unfinishedAt;
  #lastLine = document.createElement("div");
  #style = {};

  constructor(screen, offset, marked) {
    this.#screen = screen;
    this.#marked = marked;
    this.start = this.end = this.#unfinishedAt = offset;
    screen.replaceChildren(this.#lastLine);
  }

  append({ data, offset, dropped, ended }) {
    if (dropped) {
      this.#finish(this.#unfinished.length);
      this.#lastLine.before(this.#addBlock(this.end, "push", gap(dropped)));
      this.#unfinishedAt = offset;
    }
    this.#unfinished = joined(this.#unfinished, data);
    this.end = offset + data.length;
    this.#finish(this.#unfinished.lastIndexOf(NEWLINE) + 1);
    if (this.#unfinished.length > LONGEST_LINE) {
      // A progress bar has written over all but its last states. Any other line is broken here.
      const redrawn = this.#unfinished.lastIndexOf(RETURN, -LONGEST_LINE / 8);
      if (redrawn > 0) this.#take(redrawn);
      else this.#finish(startOfLastCharacter(this.#unfinished));
    }
    const text = new TextDecoder().decode(this.#unfinished, { stream: !ended });
    this.#lastLine.replaceChildren(render(text, this.#style, this.#marked).nodes);
    while (this.#isTooLarge()) {
      this.#keepingPlace(() => this.#blocks.shift().element.remove());
      this.start = this.#blocks[0].start;
    }
  }

  /** `pieces` follow each other, up to the start of the excerpt. */
  prepend(pieces) {
    dropPartialLine(pieces[0]);
    this.start = pieces[0].offset - pieces[0].dropped;
    this.#keepingPlace(() => {
      for (const { data, offset, dropped } of pieces.reverse()) {
        const element = document.createElement("div");
        // A progress bar that goes on in what follows is written over there.
        const shown = data.lastIndexOf(RETURN) > data.lastIndexOf(NEWLINE) ? data.lastIndexOf(NEWLINE) + 1 : data.length;
        element.append(render(decoder.decode(data.subarray(0, shown)), {}, this.#marked).nodes);
        this.#screen.prepend(this.#addBlock(offset, "unshift", element));
        if (dropped) this.#screen.prepend(this.#addBlock(offset - dropped, "unshift", gap(dropped)));
      }
    });
    while (this.#isTooLarge()) {
      const last = this.#blocks.pop();
      last.element.remove();
      this.#lastLine.replaceChildren();
      this.#unfinished = new Uint8Array();
      this.#style = last.style;
      this.end = this.#unfinishedAt = last.start;
    }
  }

  #isTooLarge() {
    const blocks = this.#blocks.length;
    return blocks > MOST_BLOCKS || (blocks > 2 && this.#screen.textContent.length > MOST_CHARACTERS);
  }

  /** Moves the first `length` bytes of the last line into a block. */
  #finish(length) {
    if (!length) return;
    const last = this.#blocks.at(-1);
    if (!last || last.element.className || this.#unfinishedAt - last.start > BLOCK_BYTES) {
      this.#lastLine.before(this.#addBlock(this.#unfinishedAt, "push", document.createElement("div")));
    }
    const { nodes, style } = render(decoder.decode(this.#take(length)), this.#style, this.#marked);
    this.#blocks.at(-1).element.append(nodes);
    this.#style = style;
  }

  #take(length) {
    const taken = this.#unfinished.subarray(0, length);
    this.#unfinished = this.#unfinished.slice(length);
    this.#unfinishedAt += length;
    return taken;
  }

  #addBlock(start, how, element) {
    this.#blocks[how]({ start, style: how === "push" ? this.#style : {}, element });
    return element;
  }

  /** For a change above what is being read. */
  #keepingPlace(change) {
    const fromBottom = this.#screen.scrollHeight - this.#screen.scrollTop;
    change();
    this.#screen.scrollTop = this.#screen.scrollHeight - fromBottom;
  }
}

/** For a piece that was read from anywhere. Of one that is all one line, only a partial character goes. */
export function dropPartialLine(piece) {
  if (!piece.offset || piece.dropped) return;
  const length = piece.data.subarray(0, -1).indexOf(NEWLINE) + 1 || Math.max(piece.data.findIndex(startsCharacter), 0);
  piece.data = piece.data.subarray(length);
  piece.offset += length;
}

function gap(length) {
  const textContent = `${length.toLocaleString("en")} bytes were not kept`;
  return Object.assign(document.createElement("div"), { className: "gap", textContent });
}

function joined(first, second) {
  const both = new Uint8Array(first.length + second.length);
  both.set(first);
  both.set(second, first.length);
  return both;
}

function startOfLastCharacter(bytes) {
  const start = bytes.findLastIndex(startsCharacter);
  return start > 0 ? start : bytes.length;
}
