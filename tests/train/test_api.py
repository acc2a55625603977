"""`train`, from samples and descriptions to a run."""

import numpy as np
import pandas as pd
import pytest

from zsl_export import export
from zsl_runtime import InputError, Predictor, evaluate
from zsl_runtime.readers.datasets import Samples
from zsl_train import train


def test_train_ignores_test_split(table_directory, tmp_path):
    frame = pd.read_csv(table_directory / "samples.csv", dtype=str)
    frame.loc[frame.split == "test", ["sensor 0", "label"]] = ["broken", "class 00"]
    frame.to_csv(tmp_path / "samples.csv", index=False)
    classes_path = table_directory / "classes.csv"
    train(tmp_path / "samples.csv", classes_path, tmp_path / "run", method="prototype")
    expected = (table_directory / "run" / "run.json").read_bytes()
    assert (tmp_path / "run" / "run.json").read_bytes() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "esszl"}, "Did you mean 'eszsl'"),
        ({"settings": {"rigde": 1}}, "Did you mean 'ridge'"),
        ({"settings": {"ridge": "-1"}}, "> 0.0.*ridge"),
        ({"settings": {"preset": "paper"}}, "only the iterative"),
        ({"settings": {"source_weights": "1,2"}}, "needs 1 numbers"),
        ({"encoder": "resnet18"}, "are for images"),
    ],
)
def test_train_names_invalid_option(synthetic_data, options, message):
    with pytest.raises(InputError, match=message):
        train(synthetic_data.train, synthetic_data.classes, **options)


def test_train_requires_three_classes(synthetic_data):
    features, labels = synthetic_data.train
    with pytest.raises(InputError, match="at least 3 classes"):
        train((features[:48], labels[:48]), synthetic_data.classes)


def test_train_requires_keep_samples_for_single_sample_class(synthetic_data):
    features, labels = synthetic_data.train
    samples = (features[23:], labels[23:])
    with pytest.raises(InputError, match="only one sample of 'class 00'"):
        train(samples, synthetic_data.classes)
    run = train(samples, synthetic_data.classes, settings={"keep_samples": True})
    assert run.manifest.holds_samples


def test_train_with_normal_class_gives_few_false_alarms(synthetic_data, tmp_path):
    normal_rows = np.random.default_rng(0).normal(0, 0.8, (200, 20))
    normal_labels = ["normal"] * 100
    normal_attributes = dict.fromkeys(synthetic_data.classes["class 00"], 0)
    features, labels = synthetic_data.train
    run = train(
        (pd.DataFrame(np.vstack([features, normal_rows[:100]])), [*labels, *normal_labels]),
        synthetic_data.classes | {"normal": normal_attributes},
    )
    features, labels = synthetic_data.test
    test_samples = Samples.from_arrays(
        np.vstack([features, normal_rows[100:]]), [*labels, *normal_labels]
    )
    evaluation = evaluate(export(run, tmp_path / "model.zsl").path, test_samples)
    normal_index = len(synthetic_data.classes)
    is_alarm = (evaluation.nearest[-100:] != normal_index) | evaluation.unknown[-100:]
    assert evaluation.to_dict()["false_alarms"] == pytest.approx(is_alarm.sum())
    assert is_alarm.sum() < 25


def test_train_reads_frames_like_table_files(synthetic_data, tmp_path):
    features, labels = synthetic_data.train
    classes = pd.DataFrame(synthetic_data.classes).T.replace({0: "no", 1: "yes"})
    classes = classes.rename_axis("Class").reset_index()
    classes = classes.assign(latin="genus " + classes.Class, id=range(32), extinct=0)[::-1]
    rows = pd.DataFrame(features).assign(label=labels, t=np.arange(len(labels)) / 2)
    run = train((rows, labels), classes[1:], method="ridge")
    assert run.manifest.input.columns == list(map(str, range(20)))
    assert run.manifest.sources[0].names == [*synthetic_data.classes["class 00"], "extinct"]

    classes.loc[31, "extinct"] = 1
    classes.to_csv(tmp_path / "classes.csv")
    predictor = Predictor(export(run, tmp_path / "model.zsl").path)
    predictor.add_classes(tmp_path / "classes.csv")
    assert predictor.classes[-1] == "class 31"
    assert predictor.predict(rows.head(1)).label == "class 00"
