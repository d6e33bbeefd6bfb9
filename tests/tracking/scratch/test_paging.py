"""The pages of a merged search."""

from hypothesis import given
from hypothesis import strategies as st

from mlflow_doctor.tracking.scratch.paging import Results, merged_page

NUMBERS = st.lists(st.integers(0, 9), max_size=12).map(sorted)


def paged(items, size):
    def fetch(token):
        start = int(token or 0)
        if start + size >= len(items):
            return items[start:], None
        return items[start : start + size], str(start + size).encode()

    return fetch


@given(NUMBERS, NUMBERS, st.sets(st.integers(0, 11)), st.lists(st.integers(1, 5), min_size=30, max_size=30))
def test_pages_of_any_sizes_hold_each_shown_result_once_and_in_order(real_values, own_values, hidden, sizes):
    real = [(value, "real", index) for index, value in enumerate(real_values)]
    own = [(value, "own", index) for index, value in enumerate(own_values)]
    found = []
    token = None
    for size in sizes:
        stores = [Results(paged(real, size), lambda item: item[2] not in hidden), Results(paged(own, size))]
        # This order breaks ties in another way than the stores do.
        page = merged_page(stores, lambda items: sorted(items, key=lambda item: (item[0], -item[2])), size, token)
        found += page
        token = page.token
        if token is None:
            break
        assert len(page) == size
    expected = sorted(own + [item for item in real if item[2] not in hidden])
    assert token is None
    assert sorted(found) == expected
    assert [item[0] for item in found] == [item[0] for item in expected]
