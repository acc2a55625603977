import json
from dataclasses import replace

import msgspec
import numpy as np

from tests.support.commands import run_zsl
from zsl_runtime.bundle.class_bank import ClassBank


def test_classes_remove_add_and_adapt_update_bundle(table_directory, synthetic_data, tmp_path):
    model_path = tmp_path / "model.zsl"
    examples_path = tmp_path / "examples.npz"
    unseen_names = synthetic_data.unseen
    features = synthetic_data.get_test_rows(unseen_names[0])[:3]
    np.savez(examples_path, features=features, labels=[unseen_names[0]] * 3)

    run_zsl("classes", "remove", table_directory / "model.zsl", *unseen_names, "--out", model_path)
    add_options = ["--classes", table_directory / "classes.csv", "--examples", examples_path]
    run_zsl("classes", "add", model_path, *add_options, "--out", model_path)
    run_zsl("adapt", model_path, table_directory / "samples.csv", "--out", model_path)

    class_infos = json.loads(run_zsl("classes", "list", model_path, "--json").stdout)
    class_names = [info["name"] for info in class_infos]
    assert class_names == list(synthetic_data.classes)
    assert class_infos[class_names.index(unseen_names[0])]["examples"] == 3
    assert "transductive        yes" in run_zsl("info", model_path).stdout


def test_classes_list_json_omits_example_fingerprints(predictor, tmp_path):
    bundle = predictor.bundle
    entries = [
        replace(entry, info=msgspec.structs.replace(entry.info, example_fingerprints=[1]))
        for entry in bundle.bank.classes
    ]
    replace(bundle, bank=ClassBank(entries)).save(tmp_path / "model.zsl")
    class_infos = json.loads(run_zsl("classes", "list", tmp_path / "model.zsl", "--json").stdout)
    assert list(class_infos[0]) == ["name", "seen", "described", "examples", "bonus"]
