"""Whatever is typed for a duration, a size, a time or an array, it is read rightly or refused in our words."""

from contextlib import suppress
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchctl import InvalidRequest, units
from batchctl.client import values

SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1, "ms": Fraction(1, 1000)}
POWERS = {"K": 1, "M": 2, "G": 3, "T": 4}
NUMBERS = st.decimals(0, 500, places=3).map(lambda number: f"{number:f}") | st.integers(0, 500).map(str)
WORDS = [*SECONDS, *POWERS, *"01.-+: eiBZ_\n\0\u0663\u212a\udc80", "9" * 17, "9" * 5000, "nan", "inf", "9999-12-31T23"]
TYPED = st.lists(st.sampled_from(WORDS) | NUMBERS, max_size=5).map("".join) | st.text(max_size=10)
HELD = st.integers() | st.floats() | st.timedeltas() | st.datetimes() | st.sampled_from([10**400, None, b"1", []])


@given(st.lists(st.tuples(NUMBERS, st.sampled_from(list(SECONDS))), min_size=1, max_size=4), st.sampled_from(["", " "]))
def test_a_duration_is_the_sum_of_its_parts(parts, space):
    expected = sum(Fraction(number) * SECONDS[unit] for number, unit in parts)
    assert values.seconds(space.join(number + unit for number, unit in parts)) == pytest.approx(float(expected))


@given(st.integers(0, 10 * 365 * 86_400))
def test_a_duration_that_we_print_can_be_typed_back(seconds):
    assert values.seconds(units.duration(seconds)) == seconds


@given(NUMBERS, st.sampled_from(list(POWERS)), st.sampled_from(["", "B", "iB"]), st.sampled_from([str, str.lower]))
def test_a_size_counts_in_powers_of_1024(number, prefix, suffix, case):
    assert values.size(case(number + prefix + suffix)) == round(Fraction(number) * 1024 ** POWERS[prefix])


@given(st.integers(1024**2, 1024**5))
def test_a_number_of_bytes_is_exact(count):
    assert values.size(count) == values.size(f"{count}B") == count


@given(st.integers(1, 10**6), st.integers(1, 12), st.sampled_from(["B", "K"]))
def test_a_size_above_zero_never_becomes_zero_which_is_no_limit(digits, places, unit):
    with suppress(InvalidRequest):
        assert values.size(f"0.{'0' * places}{digits}{unit}") > 0


@pytest.mark.parametrize("read", [values.seconds, values.duration, values.size, values.moment, values.indexes])
@given(text=TYPED, held=HELD)
def test_anything_else_is_refused_briefly(read, text, held):
    for attempt in (lambda: read(text), values.converting("option")(lambda: read(held))):
        assert len(refusal_of(attempt)) < 1000


def refusal_of(attempt):
    try:
        attempt()
    except InvalidRequest as error:
        return str(error)
    return ""


@pytest.mark.parametrize("read", [values.seconds, values.size])
@given(st.sampled_from(["-{}", "{}x", "{}e3", "0x{}", "{},5", "{}_0", "\u0663{}"]), NUMBERS, st.sampled_from(["", "m"]))
def test_a_number_that_only_python_would_read_is_refused(read, pattern, number, unit):
    with pytest.raises(InvalidRequest):
        read(pattern.format(number) + unit)
