import numpy as np
import pytest

from tests.support.plant import SENSORS, simulate_plant
from tests.support.synthetic import write_rows
from zsl_runtime import InputError
from zsl_train.data.multiple_tables import read_training_tables


def write_recording(path, label, fault_code, step=1):
    rows = [[*row, fault_code, label] for row in simulate_plant(label, 30, fault_code).tolist()]
    return write_rows(path, [row[::step] for row in [[*SENSORS, "fault code", "label"], *rows]])


def test_read_training_tables_matches_columns_and_skips_a_label_copy(tmp_path):
    labels = ["normal", "a", "b", "c"]
    paths = [
        write_recording(tmp_path / f"{label}.csv", label, index, step=(-1) ** index)
        for index, label in enumerate(labels)
    ]
    samples = read_training_tables(paths, withheld_classes=["c"])
    expected = np.vstack([simulate_plant(label, 30, index) for index, label in enumerate(labels)])
    assert samples.columns == SENSORS
    assert samples.features == pytest.approx(expected[:90])
    assert samples.list_run_names()[::30] == list(map(str, paths[:3]))
    assert [column.high for column in samples.schema] == pytest.approx(expected[:90].max(0))


def test_read_training_tables_rejects_missing_column_and_features(tmp_path):
    first = write_recording(tmp_path / "first.csv", "a", 1)
    second = write_rows(tmp_path / "second.csv", [["s0", "label"], [1.5, "b"]])
    with pytest.raises(InputError, match="second.csv.*'s1'"):
        read_training_tables([first, second])
    np.savez(tmp_path / "rows.npz", features=np.ones((2, 9)), labels=["a", "b"])
    with pytest.raises(InputError, match="only sensor tables"):
        read_training_tables([first, tmp_path / "rows.npz"])
