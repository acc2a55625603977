"""Every table format gives the same values, or an error that names the location and cause."""

import csv
import io

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from zsl_runtime import InputError
from zsl_runtime.readers.class_descriptions import read_classes
from zsl_runtime.readers.datasets import read_samples
from zsl_runtime.readers.tables import Table

CLASS_ROWS = [
    ["class", "size", "stripes"],
    ["NA", "1.5", "1"],
    ["007", "0.25", "0"],
    ["斑马, é", "1234.5", "1"],
]
EXPECTED_ATTRIBUTES = {"NA": [1.5, 1], "007": [0.25, 0], "斑马, é": [1234.5, 1]}
SENSOR_ROWS = [
    ["flow", "heat", "label"],
    *([f"{index % 5}.125", f"-{index % 3}.5", "ab"[index % 2]] for index in range(30)),
]


def format_csv(rows, delimiter=",", line_terminator="\n", quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO()
    csv.writer(
        text, delimiter=delimiter, lineterminator=line_terminator, quoting=quoting
    ).writerows(rows)
    return text.getvalue()


def use_decimal_commas(rows):
    return [[cell.replace(".", ",") for cell in row] for row in rows]


FORMATTERS = {
    "clean": format_csv,
    "semicolons and decimal commas": lambda rows: format_csv(use_decimal_commas(rows), ";"),
    "quoted decimal commas": lambda rows: format_csv(use_decimal_commas(rows)),
    "tabs": lambda rows: format_csv(rows, "\t"),
    "byte-order mark and CRLF": lambda rows: "\ufeff" + format_csv(rows, line_terminator="\r\n"),
    "old Mac line ends": lambda rows: format_csv(rows, line_terminator="\r"),
    "all quoted": lambda rows: format_csv(rows, quoting=csv.QUOTE_ALL),
    "title": lambda rows: "Survey, 2026\n\n" + format_csv(rows),
    "padded title": lambda rows: format_csv([["Survey", "", ""], ["", "", ""], *rows], ";"),
    "empty rows": lambda rows: format_csv([[], rows[0], ["", "", ""], *rows[1:], [], [" "]]),
    "trailing columns": lambda rows: format_csv([[*row, "", ""] for row in rows]),
    "leading column": lambda rows: format_csv([["", *row] for row in rows]),
    "pandas index": lambda rows: format_csv(
        [[index - 1 if index else "", *row] for index, row in enumerate(rows)]
    ),
    "id column": lambda rows: format_csv(
        [[index + 100 if index else "ID", *row] for index, row in enumerate(rows)]
    ),
    "header case and spaces": lambda rows: format_csv(
        [[f" {cell.upper()} " for cell in rows[0]], *rows[1:]]
    ),
    "declared separator": lambda rows: "sep=;\n" + format_csv(rows, ";"),
}


@pytest.fixture
def write_file(tmp_path):
    def write_content(text, name="table.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write_content


def read_attributes(path):
    (source,) = read_classes([path])
    return {
        name: list(attributes.values())
        for name, attributes in zip(source.names, source.values, strict=True)
    }


@pytest.mark.parametrize("format_name", FORMATTERS)
def test_table_formats_give_equal_values(write_file, format_name):
    assert read_attributes(write_file(FORMATTERS[format_name](CLASS_ROWS))) == EXPECTED_ATTRIBUTES
    samples = read_samples(write_file(FORMATTERS[format_name](SENSOR_ROWS)))
    assert samples.features.tolist() == [
        [float(flow), float(heat)] for flow, heat, _ in SENSOR_ROWS[1:]
    ]
    assert samples.labels == [row[2] for row in SENSOR_ROWS[1:]]


def test_read_classes_reads_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [
        ["Survey"],
        [],
        CLASS_ROWS[0],
        *([name, size, bool(stripes)] for name, (size, stripes) in EXPECTED_ATTRIBUTES.items()),
        [None] * 3,
    ]:
        workbook.active.append(row)
    workbook.save(tmp_path / "classes.XLSX")
    assert read_attributes(tmp_path / "classes.XLSX") == EXPECTED_ATTRIBUTES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class,a,b\nx,1,\ny,0,1\n", r"row 2, column 'b': the value is missing"),
        ("class,a\nx,1\n\ny,NaN\n", r"row 4, column 'a': the value is missing"),
        ("class,a\nx,1\ny,l\nz,0\n", r"row 3, column 'a': 'l' is not a number"),
        ("class,a\nx,red\ny,\nz,blue\nw,red\n", r"row 3, column 'a': the value is missing"),
        ("class;a\nx;1.234\ny;2\n", r"row 2, column 'a'.*decimal mark or a thousands"),
        ("class,a\nx,45%\ny,45\n", r"row 3.*some rows have a % sign"),
        ("class,a,b\nx,1,0\ny,1,5,0\nz,0,0\n", r"row 3: it has 4 values"),
        ("class,a\nBig cat,1\nbig_cat,0\n", "'Big cat' is listed again as 'big_cat'"),
        ("class,a,A\nx,1,0\n", "column 'a' is listed again"),
        ("class,a\n,1\ny,0\n", "row 2, column 'class': the cell is empty"),
        ("x,0.5,1\ny,0.25,0\n", "the first row must name the columns"),
        ("class,a\n", "no class is listed"),
        ("\n\n", "the file is empty"),
        ("class,a\né,1\n".encode("cp1252"), "not UTF-8"),
        ("class,a\nx,1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_read_classes_reports_location_and_cause(write_file, text, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read_classes([write_file(text)])


@pytest.mark.parametrize(
    ("name", "create_cell"),
    [
        ("Timestamp", lambda index: 1_700_000_000 + 60 * index),
        ("when", lambda index: f"2026-01-01 10:{index:02}"),
        ("time (s)", lambda index: index % 15 / 2),
        ("SampleID", lambda index: 7 * index % 31),
        ("counter", lambda index: index),
    ],
)
def test_sensor_columns_exclude_ids_and_timestamps(write_file, caplog, name, create_cell):
    rows = [
        [create_cell(index - 1) if index else name, *row] for index, row in enumerate(SENSOR_ROWS)
    ]
    assert read_samples(write_file(format_csv(rows))).columns == ["flow", "heat"]
    assert name in caplog.text


def test_sensor_columns_keep_measurement_with_time_header(write_file):
    rows = [
        [np.sin(2 * index) if index else "cycle time", *row]
        for index, row in enumerate(SENSOR_ROWS)
    ]
    assert read_samples(write_file(format_csv(rows))).columns[0] == "cycle time"


@pytest.mark.parametrize("cell", ["", "nan", "inf", "n/a", "Bad"])
def test_read_samples_keeps_gaps(write_file, cell):
    samples = read_samples(write_file(format_csv([*SENSOR_ROWS, ["1", cell, "a"]])))
    assert str(samples.features[-1].tolist()) == "[1.0, nan]"


def test_read_samples_rejects_invalid_values(write_file):
    with pytest.raises(InputError, match="row 32, column 'heat'"):
        read_samples(write_file(format_csv([*SENSOR_ROWS, ["1", "1O", "a"]])))


@given(
    st.lists(st.floats(-1e6, 1e6, width=32), min_size=4, max_size=12),
    st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=6),
    st.sampled_from([",", ";", "\t"]),
)
def test_read_samples_round_trips_written_values(tmp_path_factory, values, label, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    rows = [["label", "x"], [label, 0.5], *([label, value] for value in values)]
    path.write_text(format_csv(rows, delimiter), encoding="utf-8")
    samples = read_samples(path)
    assert samples.features[1:, 0].tolist() == values and set(samples.labels) == {label}


@given(
    st.text(',;\t\n"1.aé% ', max_size=40),
    st.sampled_from(["", "class,a\n", "label;x\n"]),
    st.sampled_from(["csv", "txt", "xlsx", "npz", "mat"]),
)
def test_readers_raise_only_input_error_on_malformed_files(tmp_path_factory, text, header, suffix):
    path = tmp_path_factory.getbasetemp() / f"malformed.{suffix}"
    path.write_text(header + text, encoding="utf-8")
    for count_entries in (
        lambda: len(read_samples(path)),
        lambda: len(read_classes([path])[0].names),
    ):
        try:
            assert count_entries() > 0
        except InputError as error:
            assert ".mat" in str(error) or path.name in str(error)


def test_sensor_columns_keep_names_that_contain_an_index_word(write_file):
    rows = [
        [int(index > 20) if index else "no_flow", 5 + (index > 9) if index else "NO", *row]
        for index, row in enumerate(SENSOR_ROWS)
    ]
    assert read_samples(write_file(format_csv(rows))).columns == ["no_flow", "NO", "flow", "heat"]


def test_read_samples_converts_integral_labels(write_file):
    assert read_samples(write_file("x,label\n0.5,1.0\n0.1,2.0\n")).labels == ["1", "2"]


def test_read_samples_rejects_inconsistent_percent_signs(write_file):
    with pytest.raises(InputError, match="row 3.*% sign"):
        read_samples(write_file("x,label\n50%,a\n50,b\n"))


def test_read_classes_keeps_categories_that_resemble_names_or_booleans(write_file):
    path = write_file("name,class,side\nzebra,mammal,N\nokapi,mammal,S\nemu,bird,N\n")
    expected = {"zebra": ["mammal", "N"], "okapi": ["mammal", "S"], "emu": ["bird", "N"]}
    assert read_attributes(path) == expected


def test_read_classes_rejects_units(write_file):
    with pytest.raises(InputError, match="write '3 kg' without its unit"):
        read_attributes(write_file("class,mass\na,3 kg\nb,500g\n"))


def test_get_text_rejects_cell_with_nul(tmp_path):
    path = tmp_path / "classes.csv"
    path.write_text("class,stripes\nzebra,1\nokapi\0,1\n")
    table = Table(path)
    with pytest.raises(InputError, match="row 3, column 'class': the cell has a NUL"):
        [table.get_text(row, 0) for row in table]
