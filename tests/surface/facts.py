"""A surface as text: one public name a line, with the facts that callers count on.

Facts are chosen so that a compatible change only adds some. REQUIRED is the exception, as it is a demand on callers.
"""

import re
from dataclasses import dataclass, field

REQUIRED = "required"
_PART = re.compile(r"\(\w+\)$| (-\S+|argument \d+)$")


@dataclass
class Changes:
    breaks: list[str] = field(default_factory=list)
    additions: list[str] = field(default_factory=list)


def to_text(surface):
    return "".join(f"{name}: {'; '.join(facts)}\n" if facts else f"{name}\n" for name, facts in sorted(surface.items()))


def from_text(text):
    lines = (line.partition(": ") for line in text.splitlines())
    return {name: facts.split("; ") if facts else [] for name, _, facts in lines}


def compare(old, new):
    changes = Changes()
    for name in sorted(old.keys() | new.keys()):
        owner = _PART.sub("", name)  # Of a parameter its function, and of an option its command.
        if name not in new:
            if owner == name or owner in new:
                changes.breaks.append(f"{name} is gone")
        elif name not in old:
            if REQUIRED in new[name] and owner in old:
                changes.breaks.append(f"{name} is new, and required")
            elif owner == name or owner in old:
                changes.additions.append(f"{name} is new")
        else:
            lost, gained = set(old[name]) - set(new[name]), set(new[name]) - set(old[name])
            if lost or gained:
                is_break = lost - {REQUIRED} or REQUIRED in gained
                change = f"{name} was [{'; '.join(old[name])}], and is now [{'; '.join(new[name])}]"
                (changes.breaks if is_break else changes.additions).append(change)
    return changes
