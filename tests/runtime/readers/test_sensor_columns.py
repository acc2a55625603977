import numpy as np
import pytest

from zsl_runtime.errors import InputError
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_runtime.readers.options import ReadOptions

CLASS_COUNT = 6
CLASS_ROWS = 40
ROW_COUNT = CLASS_COUNT * CLASS_ROWS
INDICES = np.arange(ROW_COUNT)
CLASSES = INDICES // CLASS_ROWS
NOISE = np.random.default_rng(0).normal(size=ROW_COUNT)
INTERVALS = np.random.default_rng(1).exponential(size=ROW_COUNT) + 0.01


def create_columns(classes=CLASSES, **columns):
    rng = np.random.default_rng(2)
    return {
        "a": rng.normal(classes, 1).round(4),
        "b": rng.normal(50, 2, len(classes)).round(4),
        **columns,
        "label": [f"k{index}" for index in classes],
    }


@pytest.fixture
def write_table(tmp_path):
    def write_columns(columns):
        path = tmp_path / "readings.csv"
        rows = [columns, *zip(*columns.values(), strict=True)]
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return path

    return write_columns


@pytest.fixture(params=["file", "frame"])
def read_columns(request, write_table):
    def read_training_split(columns, **arguments):
        if request.param == "file":
            return read_samples(write_table(columns), "train", **arguments)
        frame = pytest.importorskip("pandas").DataFrame(columns)
        return Samples.from_arrays(frame, frame["label"], split="train", **arguments)

    return read_training_split


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("faultNumber", CLASSES + 1, "copy of the label"),
        ("y", np.array([7, 3.5, 12, 1, 90, 4])[CLASSES], "copy of the label"),
        ("is_fault", (CLASSES > 0).astype(int), "copy of the label"),
        ("k3", (CLASSES == 3).astype(int), "copy of the label"),
        ("simulationRun", INDICES % CLASS_ROWS // 20 + 1, "run number"),
        ("lauf", INDICES // 10 + 100, "run number"),
        ("lauf", INDICES % CLASS_ROWS // 10 + 1, "run number"),
        ("n", np.random.default_rng(3).permutation(ROW_COUNT), "row counter"),
        ("k", INDICES % 20, "counter"),
        ("t", INTERVALS.cumsum(), "clock"),
        ("k", 100 - INDICES / 4, "reverse order"),
        ("T", INTERVALS.cumsum(), "clock"),
        ("zeit", INTERVALS.reshape(-1, 20).cumsum(axis=1).ravel(), "clock"),
        ("logged", 1_700_000_000 + INTERVALS.cumsum().astype(int), "clock"),
        ("logged", 46_000 + INDICES / 86_400, "clock"),
        ("logged", 1_700_000_000 * 10**9 + INDICES * 10**9, "clock"),
        ("day", [f"{index % 28 + 1:02}.01.2026" for index in INDICES], "text"),
        ("ph", np.where(INDICES % 4, "Bad", "7.1"), "'Bad', in 180 of 240 rows"),
        ("ph", np.where(INDICES % 4, -9999, 7 + NOISE), "-9999, in 180 of 240 rows"),
    ],
)
def test_sensor_columns_skip_column_with_reason(read_columns, caplog, name, values, reason):
    samples = read_columns(create_columns(**{name: values}))
    assert samples.columns == ["a", "b"]
    assert len(samples) == ROW_COUNT
    assert all(text in caplog.text for text in (repr(name), reason, "--columns"))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("c", 0.05 * INDICES + 0.1 * NOISE),
        ("c", NOISE.cumsum()),
        ("c", 100 - INTERVALS.cumsum()),
        ("c", (INDICES % CLASS_ROWS) * (CLASSES + 1) * 0.3),
        ("tank_level", 20 + 0.25 * INDICES),
        ("tool wear", INTERVALS.cumsum()),
        ("c", CLASSES % 2),
        ("c", CLASSES % 3),
        ("c", (INDICES % CLASS_ROWS > 10).astype(int)),
        ("pump run", (NOISE > 0).astype(int)),
        ("c", np.full(ROW_COUNT, 5)),
        ("c", np.where(CLASSES % 2, 65535, 0)),
        ("c", np.random.default_rng(4).standard_cauchy(ROW_COUNT) * 100),
        ("c", np.where(INDICES == 50, 999, 500 + 200 * NOISE).round()),
        ("c", np.where(INDICES == 50, 41_234.5, NOISE)),
        ("c", np.where(CLASSES == 2, 32767, 100 + NOISE)),
    ],
)
def test_sensor_columns_keep_real_signal_and_all_rows(read_columns, name, values):
    samples = read_columns(create_columns(**{name: values}))
    assert samples.columns == ["a", "b", name]
    np.testing.assert_allclose(samples.features[:, 2], values, rtol=1e-6)


def test_sensor_columns_skip_leaks_in_shuffled_rows(read_columns):
    columns = create_columns(t=INTERVALS.cumsum(), n=INDICES, sample=INDICES % 40, code=CLASSES)
    order = np.random.default_rng(0).permutation(ROW_COUNT)[:190]
    shuffled_columns = {name: np.array(values)[order] for name, values in columns.items()}
    assert read_columns(shuffled_columns).columns == ["a", "b"]


def test_sensor_columns_are_selected_from_all_chunks(read_columns, caplog):
    classes = np.arange(7500) // 2500
    late_values = np.where(classes, np.random.default_rng(0).normal(size=7500), np.arange(7500))
    status = np.where(np.arange(7500) < 6000, "Bad", "1.5")
    samples = read_columns(create_columns(classes, code=classes, c=late_values, d=status))
    assert samples.columns == ["a", "b", "c"]
    assert "6,000 of 7,500" in caplog.text


@pytest.mark.parametrize("split", ["train", "test", None])
def test_sensor_columns_ignore_test_rows(write_table, split):
    is_test = INDICES % 2 == 1
    columns = create_columns(
        code=np.where(is_test, NOISE, CLASSES), split=np.where(is_test, "test", "train")
    )
    samples = read_samples(write_table(columns), split)
    assert samples.columns == ["a", "b"]
    assert len(samples) == (ROW_COUNT // 2 if split else ROW_COUNT)


def test_sensor_columns_ignore_withheld_classes(read_columns):
    columns = create_columns(code=np.where(CLASSES == 5, NOISE, CLASSES), c=NOISE * 10**CLASSES)
    samples = read_columns(columns, withheld_classes=["K5"])
    assert samples.columns == ["a", "b", "c"]
    assert samples.schema[2].high < 1e5


def test_columns_option_keeps_exactly_those_columns(read_columns):
    samples = read_columns(create_columns(t=INDICES), options=ReadOptions(columns=("t", "a")))
    assert samples.columns == [column.name for column in samples.schema] == ["t", "a"]
    assert samples.features[:, 0].tolist() == INDICES.tolist()
    assert samples.select_columns(["a"]).schema == samples.schema[1:]


def test_label_column_option_names_the_labels(write_table):
    columns = create_columns(state=CLASSES)
    del columns["label"]
    with pytest.raises(InputError, match="--label-column"):
        read_samples(write_table(columns))
    samples = read_samples(write_table(columns), options=ReadOptions(label_column="State"))
    assert samples.columns == ["a", "b"]
    assert samples.labels == list(map(str, CLASSES))


def test_sensor_with_few_invalid_cells_is_an_error(read_columns):
    with pytest.raises(InputError, match="column 'c'.*'12 kPa' is not a number"):
        read_columns(create_columns(c=np.where(INDICES == 7, "12 kPa", NOISE.astype(str))))


@pytest.mark.parametrize("sentinel", [-9999, -999, -999.25, 9999, 32767, 65535, 1e30, -3.4e38])
@pytest.mark.parametrize("names", [["b"], ["a", "b", "t", "code"]])
def test_training_skips_sentinel_rows(read_columns, caplog, sentinel, names):
    columns = create_columns(t=INTERVALS.cumsum(), code=CLASSES.astype(float))
    expected = np.delete(read_columns(columns).features, [3, 100, 101], axis=0)
    for name in names:
        columns[name][[3, 100, 101]] = sentinel
    samples = read_columns(columns)
    np.testing.assert_array_equal(samples.features, expected)
    assert [column.low for column in samples.schema] == expected.min(axis=0).tolist()
    assert [column.high for column in samples.schema] == expected.max(axis=0).tolist()
    assert "skipped 3 rows" in samples.sentinel_message
    assert "rows 5, 102, 103" in caplog.text or "rows 4, 101, 102" in caplog.text


def test_only_the_training_split_skips_sentinel_rows(write_table, tmp_path, caplog):
    columns = create_columns()
    columns["a"][9] = -9999
    features = np.stack([columns["a"], columns["b"]], axis=1)
    np.savez(tmp_path / "features.npz", features=features, labels=columns["label"])
    for path in (write_table(columns), tmp_path / "features.npz"):
        assert len(read_samples(path, "train")) == ROW_COUNT - 1
        assert len(read_samples(path, "test")) == ROW_COUNT
        assert len(read_samples(path).select_split("train")) == ROW_COUNT - 1
    assert len(Samples.from_arrays(features, columns["label"])) == ROW_COUNT
    assert len(Samples.from_arrays(features, columns["label"], split="train")) == ROW_COUNT - 1
    assert "the test samples include 1 row" in caplog.text


def test_group_and_split_columns_are_read(read_columns):
    splits = np.array(["train", "val", "test"])[INDICES % 3]
    samples = read_columns(create_columns(group=INDICES // 8, split=splits))
    assert samples.columns == ["a", "b"]
    assert samples.groups == list(map(str, INDICES[::3] // 8))


def test_select_split_applies_the_split_column_of_a_frame():
    splits = np.array(["train", "val", "test"])[INDICES % 3]
    frame = pytest.importorskip("pandas").DataFrame(create_columns(split=splits))
    samples = Samples.from_arrays(frame, frame["label"]).select_split("test")
    np.testing.assert_allclose(samples.features[:, 0], frame["a"][2::3], rtol=1e-6)


def test_column_of_file_names_does_not_make_an_image_table(read_columns):
    columns = create_columns(filename=[f"run{index}.csv" for index in CLASSES])
    assert read_columns(columns).columns == ["a", "b"]
