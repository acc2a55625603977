import pytest

from zsl_runtime.errors import InputError
from zsl_runtime.readers.live_rows import read_live_rows
from zsl_runtime.readers.long_format import pivot_long_table
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.readers.tables import Table


def read_pivoted(tmp_path, text):
    path = tmp_path / "long.csv"
    path.write_text(text)
    table = pivot_long_table(Table(path))
    return [table.columns, *(row.cells for row in table)]


def test_pivot_long_table_sorts_by_time_and_holds_values(tmp_path):
    text = (
        "Timestamp,Tag,Value,Quality\n"
        "9,flow,1.5,Good\n10,flow,1.6,Good\n11,flow,1.7,Bad\n10,level,70,Good\n12,level,71,Good\n"
    )
    assert read_pivoted(tmp_path, text) == [
        ["Timestamp", "flow", "level"],
        ["9", "1.5", ""],
        ["10", "1.6", "70"],
        ["11", "", "70"],
        ["12", "", "71"],
    ]


def test_pivot_long_table_holds_no_value_across_groups(tmp_path):
    text = "time,tag,value,group\n1,a,1,x\n1,b,2,x\n1,a,3,y\n"
    assert read_pivoted(tmp_path, text)[1:] == [["1", "x", "1", "2"], ["1", "y", "3", ""]]


@pytest.mark.parametrize("reading", ["Bad", "1.5"])
def test_long_table_header_is_not_a_row_that_names_a_sensor(tmp_path, reading):
    path = tmp_path / "long.csv"
    path.write_text(f"value,tag,time\n{reading},a,Mon\n2,b,Mon\n3,c,Mon\n")
    options = ReadOptions(columns=("a", "b", "c"))
    table = pivot_long_table(Table(path, options=options), options=options)
    assert [row.cells for row in table] == [["Mon", reading, "2", "3"]]


def test_pivot_long_table_rejects_times_of_unknown_order(tmp_path):
    with pytest.raises(InputError, match="ISO 8601"):
        read_pivoted(tmp_path, "time,tag,value\n2 Jan,a,1\n1 Jan,b,2\n2 Jan,b,3\n")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["a;b\n", "1,5;2\n"], {"a": "1,5", "b": "2"}),
        (['{"a": 1, "b": NaN}\n'], {"a": 1, "b": None}),
        (["time,tag,value\n", "8,a,1\n", "8,b,2\n"], {"time": "8", "a": "1", "b": "2"}),
    ],
)
def test_read_live_rows_does_not_read_ahead(lines, expected):
    remaining_lines = iter([*lines, "later\n"])
    assert next(read_live_rows(remaining_lines, ["a", "b"])) == (len(lines), expected, "")
    assert next(remaining_lines) == "later\n"


def test_read_live_rows_continues_after_a_bad_line():
    rows = list(read_live_rows(["a,b\n", '"1,2\n', "3\n", ",\n", "4,5\n"], ["a", "b"]))
    assert [bool(row.error) for row in rows] == [True, True, False, False]


def test_read_live_rows_rejects_a_header_without_a_sensor():
    with pytest.raises(InputError, match="'b'"):
        next(read_live_rows(["a,c\n", "1,2\n"], ["a", "b"]))
