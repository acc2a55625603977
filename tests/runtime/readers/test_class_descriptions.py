"""Reading class descriptions, for training and with the column types of a trained model."""

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.synthetic import write_rows
from zsl_runtime import InputError
from zsl_runtime.bundle.manifest import DescriptionSource
from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.preprocessing.descriptions import encode_descriptions
from zsl_runtime.readers.class_descriptions import MAX_CLASSES, read_classes, read_names
from zsl_runtime.readers.options import ReadOptions

FORMATS = pytest.mark.parametrize("version", [1, 2])
PERCENT = {"low": 0.1, "high": 0.9, "has_percent_sign": True}
UNSIGNED = {"low": 10, "high": 90}
FRACTION = {"low": 0.1, "high": 0.9}


def create_source(version, name="size", upper_bound=100, categories=(), **schema):
    """Return a source with one numeric attribute and, with `categories`, the attribute `horns`."""
    names = [name, *(f"horns={category}" for category in categories)]
    return DescriptionSource(
        kind="attributes",
        dim=len(names),
        names=names,
        low=[0.0] * len(names),
        high=[upper_bound] + [1.0] * len(categories),
        categories={"horns": list(categories)} if categories else {},
        schema=[ColumnSchema(name=name, **(schema or {"low": 0, "high": upper_bound}))]
        if version == 2
        else msgspec.UNSET,
    )


def encode_mapping(source, attributes):
    return encode_descriptions(source, ["okapi"], [attributes], None)[0].tolist()


def encode_table(source, directory, rows):
    path = write_rows(directory / "new.csv", rows)
    (raw,) = read_classes([path], model_sources=[source])
    assert raw.names == ["okapi"]
    return encode_mapping(source, raw.values[0])


@pytest.fixture(params=["table", "dict"])
def encode(request, tmp_path):
    def encode_attributes(source, attributes):
        if request.param == "dict":
            return encode_mapping(source, attributes)
        rows = [[*attributes, "class"], [*attributes.values(), "okapi"]]
        return encode_table(source, tmp_path, rows)

    return encode_attributes


@FORMATS
@pytest.mark.parametrize("name", ["sleep_time", "notes", "tooth id", "summary", "label"])
def test_trained_attribute_is_kept_whatever_its_name(encode, version, name):
    assert encode(create_source(version, name), {name: "3"}) == [3]


@FORMATS
@pytest.mark.parametrize("index", range(4))
def test_categorical_attribute_stays_categorical(encode, version, index):
    categories = ["no", "4", "none", "3 cm"]
    source = create_source(version, categories=categories)
    actual = encode(source, {"size": "1", "horns": categories[index]})
    assert actual == [1, *np.eye(4)[index]]


@pytest.mark.parametrize(
    ("version", "upper_bound", "schema", "cell", "expected"),
    [
        (2, 100, UNSIGNED, "41%", 41),
        (2, 100, PERCENT, "41%", 0.41),
        (2, 1, PERCENT, "0.41", 0.41),
        (2, 1, FRACTION, "41%", 0.41),
        (2, 1, PERCENT | {"low": 0.01, "high": 0.02}, "50%", 0.5),
        (2, 100, PERCENT, "41", 0.41),
        (1, 1, {}, "41%", 0.41),
    ],
)
def test_percentage_is_never_read_on_another_scale(
    encode, version, upper_bound, schema, cell, expected
):
    source = create_source(version, upper_bound=upper_bound, **schema)
    try:
        assert encode(source, {"size": cell}) == pytest.approx([expected])
    except InputError as error:
        assert ("%" in cell) != schema.get("has_percent_sign", version == 1)
        assert "'size'" in str(error)


@pytest.mark.parametrize(("upper_bound", "cell"), [(100, "41%"), (30, "41%"), (1, "41")])
def test_format_1_refuses_percentage_on_unknown_scale(encode, upper_bound, cell):
    with pytest.raises(InputError, match="'size'.*scale of the training table"):
        encode(create_source(1, upper_bound=upper_bound), {"size": cell})


@FORMATS
@given(
    header=st.sampled_from(["site", "name", "label", "description", "time", "id", "size_sd", ""]),
    cell=st.sampled_from(["", "1,5", "1.234,5", "7%", "n/a", "3 kg", "a;b", 'a "b"', "12"]),
    position=st.integers(0, 3),
)
def test_unused_column_never_changes_class(tmp_path_factory, version, header, cell, position):
    source = create_source(version, categories=["long", "no"])
    rows = [["class", "size", "horns"], ["okapi", "1.250", "no"]]
    rows[0].insert(position, header)
    rows[1].insert(position, cell)
    if not header and position == 3:
        rows[0].append("last")  # a value beyond the header is an error
        rows[1].append("x")
    assert encode_table(source, tmp_path_factory.getbasetemp(), rows) == [1.25, 0, 1]
    assert encode_mapping(source, {header: cell, "size": "1.250", "horns": "no"}) == [1.25, 0, 1]


def test_misspelled_column_is_named(tmp_path, caplog):
    source = create_source(2, categories=["long", "no"])
    with pytest.raises(InputError, match="missing for 'size'"):
        encode_table(source, tmp_path, [["class", "sise", "horns"], ["okapi", 1, "no"]])
    assert "'sise', so it is skipped. Did you mean 'size'?" in caplog.text


def test_training_table_gives_schema_of_numeric_attributes(tmp_path):
    rows = [["class", "red", "coat", "legs"], ["a", "10%", "fur", 2], ["b", "40%", "down", 4]]
    (raw,) = read_classes([write_rows(tmp_path / "classes.csv", rows)])
    actual = [(column.name, column.high, column.has_percent_sign) for column in raw.schema]
    assert actual == [("red", 0.4, True), ("legs", 4, False)]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("table.csv", "class,size\némeu,1\n"),
        ("names.txt", "émeu\n"),
        ("vectors.txt", "émeu 1.5 2.5\n"),
        ("articles/émeu.txt", "Un émeu."),
    ],
)
def test_encoding_applies_to_every_reader(tmp_path, encoding, file_name, text):
    (tmp_path / "articles").mkdir()
    (tmp_path / file_name).write_text(text, encoding=encoding)
    path = tmp_path / file_name.split("/")[0]
    with pytest.raises(InputError):
        read_classes([path])
    assert read_classes([path], ReadOptions(encoding))[0].names == ["émeu"]


def test_articles_are_read_or_counted_as_skipped(tmp_path, caplog):
    for name in ("emu.txt", "kudu.MD", "yak.rst", "README.md", "zebu.pdf", ".DS_Store"):
        (tmp_path / name).write_text("An animal.")
    (tmp_path / "drafts").mkdir()
    assert read_classes([tmp_path])[0].names == ["emu", "kudu", "yak"]
    assert "skipped 3 of 6" in caplog.text
    assert "'zebu.pdf'" in caplog.text


def test_names_limit_counts_names_only(tmp_path):
    path = tmp_path / "names.txt"
    text = "".join(f"n{index}\n" for index in range(MAX_CLASSES))
    path.write_text("class\n\n" + text)
    assert len(read_names(path)) == MAX_CLASSES
    for extra_lines in ("a\n", "a\nb\nc\n"):
        path.write_text("\n" + text + extra_lines)
        with pytest.raises(InputError, match="limit of 200,000"):
            read_names(path)
