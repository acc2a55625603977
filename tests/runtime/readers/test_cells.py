import pytest

from zsl_runtime.readers.cells import parse_value


@pytest.mark.parametrize(
    ("cell", "decimal_mark", "expected"),
    [
        ("Yes", ".", 1),
        ("FALSE", ".", 0),
        ("45 %", ".", 0.45),
        ("\u22121e3", ".", -1000),
        ("1,234", ",", 1.234),
        ("1,234", ".", 1234),
        ("1.234", ",", 1234),
        ("0,125", ".", 0.125),
        ("1.234,5", ".", 1234.5),
        ("1,234,567.5", ",", 1234567.5),
        ("1 234,5", None, 1234.5),
    ],
)
def test_parse_value_accepts_notation(cell, decimal_mark, expected):
    assert parse_value(cell, decimal_mark) == expected
