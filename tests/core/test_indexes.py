from hypothesis import given
from hypothesis import strategies as st

from batchctl.spec.indexes import IndexSet

HOLES = st.sets(st.integers(3, 19), max_size=8)


@given(HOLES, HOLES)
def test_an_index_set_behaves_as_the_set_of_its_members(first_holes, second_holes):
    indexes = IndexSet([(3, 20)]).without(sorted(first_holes)).without(sorted(second_holes - first_holes))
    members = sorted(set(range(3, 20)) - first_holes - second_holes)

    assert len(indexes) == len(members)
    assert [index for index in range(25) if index in indexes] == members
    assert all(list(indexes.all_from(start)) == [m for m in members if m >= start] for start in range(25))


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 20), st.integers(1, 4)), min_size=1, max_size=5), HOLES)
def test_a_list_of_ranges_with_steps_is_their_union(ranges, holes):
    parsed = IndexSet.parse(",".join(f"{first}-{first + length}:{step}" for first, length, step in ranges))
    members = sorted({index for first, length, step in ranges for index in range(first, first + length + 1, step)})

    assert list(parsed.all_from(0)) == [index for index in range(60) if index in parsed] == members
    assert list(IndexSet.parse(str(parsed)).all_from(0)) == members
    assert [index for part in parsed.between(5, 20) for index in part] == [m for m in members if 5 <= m <= 20]
    rest = parsed.without(sorted(holes.intersection(members)))
    assert [index for part in IndexSet(rest.ranges).parts for index in part] == [m for m in members if m not in holes]
