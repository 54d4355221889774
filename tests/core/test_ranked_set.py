from hypothesis import given
from hypothesis import strategies as st

from batchctl.core.state.ranked_set import RankedSet


@given(st.lists(st.tuples(st.integers(0, 9), st.none() | st.integers(0, 9)), max_size=300))
def test_the_first_is_always_the_least_of_what_was_put_and_not_discarded(changes):
    ranked, model = RankedSet(), {}
    for member, rank in changes:
        if rank is None:
            ranked.discard(member)
            model.pop(member, None)
        else:
            ranked.put(member, (rank,))
            model[member] = (rank,)
        assert ranked.first() == min(model, key=lambda member: (model[member], member), default=None)
