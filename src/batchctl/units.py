"""Durations, sizes and counts, as people read and type them."""

import re

LONGEST_DURATION = 10 * 365 * 86_400
_LARGEST_SIZE = 1024**5
_LEAST_SIZE_WITHOUT_UNIT = 1024**2
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_TIME_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))
_SECONDS = {**dict(_TIME_UNITS), "ms": 0.001}
_NUMBER = r"(?:\d{1,16}(?:\.\d*)?|\.\d+)"
_DURATION_PART = re.compile(rf"({_NUMBER}) ?(ms|[dhms]) ?", re.ASCII)
_SIZE = re.compile(rf"({_NUMBER}) ?(?:([KMGT])I?)?(B)?", re.ASCII | re.IGNORECASE)


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_SIZE_UNITS) - 1)
    return f"{round(count / 1024**power, 1):g}{_SIZE_UNITS[power]}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 3 if seconds < 1 else 1):g}s"
    parts = []
    rest = round(seconds)
    for unit, length in _TIME_UNITS:
        amount, rest = divmod(rest, length)
        if amount:
            parts.append(f"{amount}{unit}")
    return "".join(parts)


def count(amount: float, noun: str) -> str:
    return f"{number(amount)} {noun}{'' if amount == 1 else 's'}"


def number(amount: float) -> str:
    return f"{amount:,.3f}".rstrip("0").rstrip(".")


def hours(amount: float) -> str:
    """A small amount gets more decimals, so that a few seconds still show."""
    if not amount:
        return "0"
    if amount >= 10:
        return f"{amount:,.1f}"
    return f"{amount:.2f}" if amount >= 0.1 else f"{amount:.4f}"


def parse_duration(text: str) -> float:
    """Raises ValueError, whose message follows the quoted text, as in "is not a ..."."""
    spelled = text.strip()
    if re.fullmatch(_NUMBER, spelled, re.ASCII):
        spelled += "s"
    if not spelled or _DURATION_PART.sub("", spelled):
        raise ValueError("is not a duration. Write it as 90, 90s, 5m, 1h30m or 2d.")
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in _DURATION_PART.findall(spelled))
    if seconds > LONGEST_DURATION:
        raise ValueError("is longer than ten years, which is the limit.")
    return seconds


def parse_size(text: str) -> int:
    """Raises ValueError, whose message follows the quoted text, as in "is not a ..."."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ValueError("is not a size. Write it as 512M, 1.5G or 4GiB.")
    amount, prefix, byte_sign = match.groups()
    if not prefix and not byte_sign and 0 < float(amount) < _LEAST_SIZE_WITHOUT_UNIT:
        raise ValueError(f"would be that many bytes. Add a unit, as in {amount}M or {amount}G.")
    byte_count: int = round(float(amount) * 1024 ** " KMGT".index((prefix or " ").upper()))
    if float(amount) and not byte_count:
        raise ValueError("is less than a byte. Give more, or 0.")
    if byte_count > _LARGEST_SIZE:
        raise ValueError("is more than 1024TiB, which is the limit.")
    return byte_count
