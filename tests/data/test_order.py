import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bnrepro.data.order import BatchOrder


@given(st.integers(1, 11), st.integers(1, 29), st.booleans())
def test_batches_do_not_depend_on_where_a_run_resumed(batch_size, stop, thorough):
    whole = BatchOrder(23, batch_size, 0, thorough).batches(0, 30)
    np.testing.assert_array_equal(BatchOrder(23, batch_size, 0, thorough).batches(stop, 30 - stop), whole[stop:])


def test_only_thorough_shuffling_changes_who_shares_a_batch():
    for thorough in (True, False):
        first, second = BatchOrder(103, 5, 0, thorough).batches(0, 40).reshape(2, 20, 5).tolist()
        assert len(np.unique(first)) == len(np.unique(second)) == 100
        assert first != second
        assert (sorted(first) == sorted(second)) == (not thorough)
