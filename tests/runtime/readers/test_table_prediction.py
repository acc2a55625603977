"""A table gives the values that training would read, or an error at the row that is invalid."""

import csv
import io
import random
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from zsl_runtime import InputError
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.schema import ColumnSchema, estimate_schema
from zsl_runtime.preprocessing.rows import RowPreprocessor
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.readers.tables import Table

SCHEMA = (
    ColumnSchema(name="speed", low=800, high=1500, unit="rpm"),
    ColumnSchema(name="valve", low=20, high=60),
)
WIDE_SCHEMA = tuple(ColumnSchema(name=column.name, low=0, high=2000) for column in SCHEMA)


def create_row_preprocessor(schema):
    return RowPreprocessor(len(schema), tuple(column.name for column in schema), tuple(schema))


def collect_results(batches):
    """Return each row's values, or its error message."""
    return [
        batch.errors.get(index) or [float(f"{value:.6g}") for value in values]
        for batch in batches
        for index, values in enumerate(batch.values)
    ]


def read_results(path, schema=SCHEMA, **options):
    preprocessor = create_row_preprocessor(schema)
    return collect_results(preprocessor.batch_files([path], 64, ReadOptions(**options)))


@pytest.fixture
def read_text(tmp_path):
    def read_content(text, schema=SCHEMA, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_results(path, schema, **options)

    return read_content


@pytest.mark.parametrize(
    ("low", "high", "has_percent_sign", "cell", "expected"),
    [
        (20, 60, False, "41.5%", 41.5),
        (20, 60, False, "0.5%", 0.5),
        (0, 5, False, "3%", 3),
        (0.2, 0.6, False, "41.5%", 0.415),
        (0.2, 0.6, False, "0.4%", 0.4),
        (0, 1, False, "0.5%", None),
        (0.2, 0.6, True, "41.5%", 0.415),
        (0.2, 0.6, True, "41.5", 0.415),
        (0.2, 0.6, True, "0.415", 0.415),
        (0, 1, True, "0.5", None),
        (-np.inf, np.inf, False, "41.5%", None),
    ],
)
def test_schema_settles_percent_scale(read_text, low, high, has_percent_sign, cell, expected):
    schema = [ColumnSchema(name="valve", low=low, high=high, has_percent_sign=has_percent_sign)]
    preprocessor = create_row_preprocessor(schema)
    frame = pytest.importorskip("pandas").DataFrame({"note": ["x"], "valve": [cell]})
    results = read_text(f"valve,note\n{cell},x\n", schema)
    for samples in ([{"valve": cell}], [[cell]], frame):
        results += collect_results(preprocessor.batch_samples(samples, 8))
    for result in results:
        assert result == [expected] if expected else "is ambiguous" in result


def test_schema_scales_named_numbers_but_not_arrays():
    schema = [ColumnSchema(name="valve", low=0, high=1, has_percent_sign=True)]
    preprocessor = create_row_preprocessor(schema)
    samples = [{"valve": 45}, {"valve": 0.45}, np.array([45.0])]
    assert collect_results(preprocessor.batch_samples(samples, 8)) == [[0.45], [0.45], [45]]


def test_create_schema_stores_unit_range_and_percent_sign(tmp_path, caplog):
    path = tmp_path / "table.csv"
    path.write_text("p,load,t [°C],label\nkPa,,,\n1,10%,5,a\n3,30%,6,b\n", encoding="utf-8")
    table = Table(path, hints=["label"])
    values, _ = table.parse_numbers(list(table), [0, 1, 2])
    schema = [table.create_schema(column, values[:, column]) for column in range(3)]
    assert schema[0] == ColumnSchema(name="p", low=1, high=3, unit="kPa")
    assert schema[1].has_percent_sign and schema[2].unit == "°C"
    assert "skipped row 2, which holds units" in caplog.text


@pytest.mark.parametrize("header", ["speed,valve\nHz,%", "speed (Hz),valve"])
def test_table_rejects_unit_that_contradicts_training(read_text, header):
    with pytest.raises(InputError, match="the unit is 'Hz', but the model was trained on 'rpm'"):
        read_text(f"{header}\n900,30\n")


@pytest.mark.parametrize(
    "text",
    [
        "speed [RPM],valve\n900,30\n1000,40\n",
        "speed,valve\n1/min,%\nAvg,Smp\n900,30\n1000,40\n",
        "speed,valve\n# exported\n900,30\n1000,40\n",
        "speed,valve\nrpm,%\n900,30\n\ufeffspeed,valve\nrpm,%\n1000,40\n",
        "site,a\nline,b\nshift,c\nunit,d\nspeed,valve,x\n900,30,1\n1000,40,1\n",
        "speed,unit,valve,unit\n900,rpm,30,%\n1000,rpm,40,%\n",
        "speed,valve\n900,30\n1000,40\n\0\0\0\0",
        'speed,valve,note\n900,30,"a\nb, c, d"\n1000,40,\n',
        pytest.param(f'speed,valve,note\n900,30,"{"x" * 200_000}"\n1000,40,\n', id="large cell"),
    ],
)
def test_table_reads_layout(read_text, text):
    assert read_text(text) == [[900, 30], [1000, 40]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("30,7", "it has 2 values, but the header names 3"),
        ('950,30,"sticks', "a quotation mark is not closed"),
        ("Bad,Bad,x", "'Bad' is not a number"),
        ("n/a,,x", "the value is missing"),
        ("950 rpm,30 kg,x", "is not a number"),
    ],
)
@pytest.mark.parametrize("last_note", ["ok", '"ok"'])
def test_table_reports_invalid_row_and_continues(read_text, line, message, last_note):
    error, *results = read_text(f"speed,valve,note\n{line}\n900,30,ok\n1000,40,{last_note}\n")
    assert "row 2" in error and message in error
    assert results == [[900, 30], [1000, 40]]


def test_table_does_not_join_rows_between_stray_quotes(read_text):
    error, *results = read_text('speed,valve,note\n950,30,"a\n900,30,b\n1000,40,pipe 3"\n')
    assert "quotation mark" in error and results == [[900, 30], [1000, 40]]


def test_table_rejects_reordered_header(read_text):
    with pytest.raises(InputError, match="row 3: it repeats the header"):
        read_text("speed,valve\n900,30\nvalve,speed\n30,900\n")


@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ("speed;valve\n1,200;30\n950;40\n", SCHEMA, [1200, 30]),
        ("speed;valve\n1,200;30\n950;40\n", WIDE_SCHEMA, None),
        ("speed;valve;version\n1,200;30,125;2.1\n", WIDE_SCHEMA, [1.2, 30.125]),
        ('speed,valve\n900,"30,125"\n', SCHEMA, [900, 30.125]),
        ('speed,valve\n900,"30,125"\n', estimate_schema(["speed", "valve"]), None),
        ('speed,valve\n"1,200",30.5\n', WIDE_SCHEMA, [1200, 30.5]),
        ("speed;valve\n1.200;30,5\n", WIDE_SCHEMA, [1200, 30.5]),
    ],
)
def test_table_settles_or_rejects_ambiguous_separator(read_text, text, schema, expected):
    result = read_text(text, schema)[0]
    assert result == expected if expected else "is ambiguous" in result


def test_table_finds_decimal_mark_after_first_rows(read_text):
    text = "speed;valve\n" + "1,200;30\n" * 500 + "950.5;30\n"
    assert read_text(text, WIDE_SCHEMA)[0] == [1200, 30]


def test_table_reports_late_contradiction_of_decimal_mark(read_text):
    text = "speed\tvalve\n" + "1.200\t30\n" * 500 + "950,5\t30\n"
    assert "ambiguous" in str(read_text(text, WIDE_SCHEMA))


@pytest.mark.parametrize("seed", range(60))
def test_unused_columns_never_change_results(read_text, seed):
    generator = random.Random(seed)
    delimiter = generator.choice(",;\t")
    used_cells = generator.sample(["1,200", "950", "1.200", "3,5", "2.5", "40%", "", "Bad"], 3)
    rows = [[generator.choice(used_cells), generator.choice(["7", "30,125"])] for _ in range(6)]
    rows.insert(0, ["speed", "valve"])
    unused_cells = ["2.1", "2,1", "5%", "a;b;c;d", "a,b|c\td", '3" pipe', "a\nb", "", "\0", "kPa"]
    unused_names = ["note", "note", "label", "path", "a;b", "x,y", "speed 2", "7"]
    schema = generator.choice([SCHEMA, WIDE_SCHEMA])

    def read_rows():
        text = io.StringIO()
        escaped_rows = [[cell.replace("\0", "NUL") for cell in row] for row in rows]
        csv.writer(text, delimiter=delimiter).writerows(escaped_rows)
        results = read_text(text.getvalue().replace("NUL", "\0"), schema)
        # A multi-line cell changes the row numbers in messages.
        return [row.split(", column")[1] if isinstance(row, str) else row for row in results]

    expected = read_rows()
    for _ in range(4):
        column = generator.randint(0, len(rows[0]))
        for index, row in enumerate(rows):
            row.insert(column, generator.choice(unused_cells if index else unused_names))
        assert read_rows() == expected


def test_missing_column_suggests_only_unused_columns(read_text):
    schema = estimate_schema(["gauge_4", "gauge_24"])
    with pytest.raises(InputError, match=r"there is no column 'gauge_24'\.$"):
        read_text("gauge_4,x\n1,2\n", schema)
    with pytest.raises(InputError, match="Did you mean 'guage_24'"):
        read_text("gauge_4,guage_24\n1,2\n", schema)


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16", 1), ("utf-16-le", 1)])
def test_table_reads_only_the_named_encoding(read_text, encoding, line):
    content = "speed,valve,note\n900,30,\n1000,40,é\n".encode(encoding)
    with pytest.raises(InputError, match=f"line {line}: .*--encoding"):
        read_text(content)
    assert read_text(content, encoding=encoding) == [[900, 30], [1000, 40]]


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_table_rejects_unknown_encoding(read_text, encoding):
    with pytest.raises(InputError, match=f"--encoding must be a text codec.*{encoding}"):
        read_text("speed,valve\n", encoding=encoding)


def write_workbook(path, rows_by_sheet):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    workbook.active = len(rows_by_sheet) - 1
    workbook.save(path)
    return path


def test_workbook_reads_visible_sheets_with_the_columns(tmp_path, caplog):
    sheets = {
        "hidden": [["speed", "valve"], [1, 2]],
        "notes": [["author"], ["me"]],
        "May": [["speed", "valve", "note"], [900, 30]],
        "June": [["valve", "speed"], [40, 1.234]],
    }
    path = write_workbook(tmp_path / "log.xlsx", sheets)
    assert read_results(path) == [[900, 30], [1.234, 40]]
    assert "hidden sheet 'hidden'" in caplog.text and "skipped the sheet 'notes'" in caplog.text
    (batch,) = create_row_preprocessor(SCHEMA).batch_files([path], 8)
    assert batch.names == [f"{path}:May:2", f"{path}:June:2"]
    assert read_results(path, sheet="hidden") == [[1, 2]]
    with pytest.raises(InputError, match="--sheet must be one of"):
        read_results(path, sheet="July")
    with pytest.raises(InputError, match="'May', 'June'.*--sheet"):
        Table(path, hints=["speed"])


def test_workbook_reports_formula_without_cached_value(tmp_path):
    rows = [["speed", "valve", "sum"], [900, 30, "=A2+B2"], ["=A2", "=B2"]]
    values, error = read_results(write_workbook(tmp_path / "log.xlsx", {"log": rows}))
    assert values == [900, 30] and "row 3, column 'speed': the cell has a formula" in error


def test_workbook_reads_percent_format_as_percent_sign(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["speed", "valve"], [900, 0.415], [900, 41.5]]:
        workbook.active.append(row)
    workbook.active["B2"].number_format = "0.0%"
    workbook.active["B3"].number_format = '0.0"%"'
    workbook.save(tmp_path / "log.xlsx")
    assert read_results(tmp_path / "log.xlsx") == [[900, 41.5]] * 2


def test_parquet_follows_the_same_rules(tmp_path):
    arrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    columns = {"tags": [[1], [], [2]], "valve": ["30%", "40", "50"], "speed": [1.234, 900, None]}
    parquet.write_table(arrow.table(columns), tmp_path / "log.parquet", row_group_size=2)
    *results, error = read_results(tmp_path / "log.parquet")
    assert results == [[1.234, 30], [900, 40]] and "row 3, column 'speed'" in error
    (tmp_path / "log.parquet").write_text("speed,valve\n")
    with pytest.raises(InputError, match="this Parquet file cannot be read"):
        read_results(tmp_path / "log.parquet")


def test_table_compares_units_in_headers(read_text):
    schema = [ColumnSchema(name="heat (°C)", low=10, high=30, unit="°C")]
    assert read_text("heat [degC],x\n20,1\n", schema) == [[20]]
    with pytest.raises(InputError, match="the unit is '°F'"):
        read_text("heat (°F),x\n70,1\n", schema)


def test_table_keeps_labelled_row_that_resembles_units(tmp_path):
    (tmp_path / "classes.csv").write_text("animal,size\ncat,m\ndog,2\nemu,3\n")
    assert len(list(Table(tmp_path / "classes.csv", hints=["class"]))) == 3


def test_estimate_schema_reads_ranges_from_embed_graph():
    bundle = Bundle.load(Path(__file__).parents[2] / "stored/format-1/sensor/model.zsl")
    schema = estimate_schema(bundle.manifest.input.columns, bundle.files["embed.onnx"])
    assert schema and all(-np.inf < column.low < column.high < np.inf for column in schema)


def test_training_does_not_take_thousands_separator_from_other_columns(tmp_path):
    (tmp_path / "log.csv").write_text("flow;clock;version\n16,250;0.5;2.1\n17,125;1.5;2.1\n")
    table = Table(tmp_path / "log.csv")
    _, errors = table.parse_numbers(list(table), [0, 1, 2])
    assert "'16,250' is ambiguous" in errors[0]
