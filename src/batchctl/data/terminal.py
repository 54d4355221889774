"""Turns a task's output into the text that a terminal would be left with. web/static/terminal.js draws the same."""

import re

_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_SEQUENCE = re.compile(
    r"\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)?|\x1b\[[0-?]*$|\x1b[ -/]*[0-~]?|\x08+|"
    + _CONTROL.pattern
)
_WIDEST_JUMP = 1000


def text_of(output: bytes) -> str:
    """Without colours, and with only the last state of a line that was written over. Every newline is kept."""
    text = _COLOUR.sub("", output.decode(errors="replace")).replace("\r\n", "\n")
    if not _CONTROL.search(text):
        return text
    return "\n".join(_draw(line) if _CONTROL.search(line) else line for line in text.split("\n"))


def _draw(line: str) -> str:
    cells: list[str] = []
    column = position = 0

    def write(text: str) -> int:
        if text:
            cells.extend(" " * (column - len(cells)))
            cells[column : column + len(text)] = text
        return column + len(text)

    for sequence in _SEQUENCE.finditer(line):
        column = write(line[position : sequence.start()])
        position = sequence.end()
        parameter = sequence[1] or ""
        command = sequence[2] or sequence[0]
        amount = int(parameter[:9]) if parameter.isdigit() else 0
        steps = min(amount or 1, _WIDEST_JUMP)
        if command == "\r":
            column = 0
        elif command == "G":
            column = steps - 1
        elif command[0] == "\b":
            column = max(column - len(command), 0)
        elif command == "D":
            column = max(column - steps, 0)
        elif command == "C":
            column = min(column + steps, max(column, _WIDEST_JUMP))
        elif command == "K":
            del cells[0 if amount else column :]
    write(line[position:])
    return "".join(cells)
