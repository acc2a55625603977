"""Which spellings of a name match, and the class order of stored runs."""

import pytest

from zsl_runtime.utils.names import NameIndex, compute_sort_key


@pytest.mark.parametrize(
    ("name", "spelling", "is_match"),
    [
        ("Black_Tern", "black tern", True),
        ("fault_1", "Fault1", True),
        ("t_1_11", "T 1  11", True),
        ("t_1_11", "t_11_1", False),
        ("2", "2.0", True),
        ("2.0", "2", True),
        ("20", "2.0", False),
        ("1.2", "1.2.0", False),
    ],
)
def test_name_index_matches_spellings(name, spelling, is_match):
    assert (NameIndex([name], "class").get(spelling) == 0) == is_match


def test_sort_key_keeps_order_of_stored_runs():
    expected = ["2-a", "2.0", "a_1_2", "A13", "a_1_4", "t_11_1", "t_1_11"]
    assert sorted(expected, key=compute_sort_key) == expected
    assert compute_sort_key("t_11_1") < compute_sort_key("t_1_11")  # no tie
