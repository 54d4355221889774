from hypothesis import given
from hypothesis import strategies as st

from batchctl.wire_text import from_wire, to_wire

AWKWARD = st.lists(st.binary(max_size=3) | st.sampled_from([b"\xf4\x8f\xba\x80", b"\xf4\x8f", "é".encode()]))


@given(AWKWARD.map(b"".join))
def test_any_bytes_survive_a_proto3_string(data):
    on_the_wire = to_wire(data.decode(errors="surrogateescape")).encode()
    assert from_wire(on_the_wire.decode()).encode(errors="surrogateescape") == data


def test_text_travels_as_it_is():
    assert to_wire("naïve 日本 🎉") == "naïve 日本 🎉"
