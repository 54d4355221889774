"""Amounts in words, for messages."""

_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_TIME_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_SIZE_UNITS) - 1)
    return f"{round(count / 1024**power, 1):g}{_SIZE_UNITS[power]}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 3 if seconds < 1 else 1):g}s"
    parts, rest = [], round(seconds)
    for unit, length in _TIME_UNITS:
        amount, rest = divmod(rest, length)
        if amount:
            parts.append(f"{amount}{unit}")
    return "".join(parts)


def count(amount: float, noun: str) -> str:
    return f"{number(amount)} {noun}{'' if amount == 1 else 's'}"


def number(amount: float) -> str:
    return f"{amount:,.3f}".rstrip("0").rstrip(".")
