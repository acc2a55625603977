"""python -m tests.stored.generate: writes `format-2`, once, before the format is released."""

import json
import os
import shutil
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

from tests.support.plant import (
    PLANT_CLASSES,
    PLANT_UNSEEN,
    SENSORS,
    create_samples,
    simulate_motor,
    simulate_plant,
)
from tests.support.stored_cases import STORED_DIRECTORY, StoredCase, collect_answers, read_manifest
from tests.support.synthetic import create_synthetic_data, write_rows
from tests.support.vision_language import write_color_model
from zsl_export import export
from zsl_export.optimization.config import SearchConfig
from zsl_runtime import Predictor
from zsl_train import train

FORMAT = 2
OUTPUT_DIRECTORY = STORED_DIRECTORY / f"format-{FORMAT}"
# Runs name their encoders and images by these paths, which are relative to `OUTPUT_DIRECTORY`.
VIT = "local-dir:encoder"
TOWERS = "towers"
IMAGES = Path("../format-1/images")
IMAGE_SIZE = 32
SETTINGS = {"folds": 3}


def get_color(name):
    """Return the red, green and blue, from 0 to 1, of a name such as "colour-012"."""
    return [int(digit) / 2 for digit in name[-3:]]


def list_images(pattern):
    return [path.as_posix() for path in sorted(IMAGES.glob(pattern))]


def list_color_names():
    return sorted({Path(path).stem for path in list_images("*/colour-*")})


def describe_colors():
    return {name: dict(zip("rgb", get_color(name), strict=True)) for name in list_color_names()}


def write_vit():
    torch.manual_seed(0)
    arguments = {"patch_size": 8, "embed_dim": 16, "depth": 4, "global_pool": "token"}
    model = timm.create_model("test_vit", img_size=IMAGE_SIZE, mlp_ratio=2, **arguments)
    model.pretrained_cfg["input_size"] = (3, IMAGE_SIZE, IMAGE_SIZE)
    directory = Path(VIT.removeprefix("local-dir:"))
    directory.mkdir()
    model.reset_classifier(0)
    arguments |= {"img_size": IMAGE_SIZE, "mlp_ratio": 2}
    save_for_hf(model, directory, model_args=arguments, safe_serialization=True)


def create_case(name):
    case = StoredCase(name, OUTPUT_DIRECTORY)
    case.directory.mkdir()
    return case


def write_record(case, record):
    """Write `case.json`, and return the manifest."""
    path = case.directory / "case.json"
    path.write_text(json.dumps(record))
    answers = collect_answers(case.bundle_path, case.read_record())
    path.write_text(json.dumps(record | {"answers": answers}, allow_nan=False) + "\n")
    manifest = read_manifest(case.bundle_path)
    assert manifest["format"] == FORMAT, case.name
    print(f"Wrote {case.name}.", flush=True)
    return manifest


def write_run_case(name, run, record, **export_options):
    """Write a run, its bundle and their answers, and return the manifest."""
    case = create_case(name)
    paths = [os.path.relpath(path) for path in run.record.paths]
    replace(run, record=msgspec.structs.replace(run.record, paths=paths)).save(case.run_directory)
    export(case.run_directory, case.bundle_path, device="cpu", **export_options)
    return write_record(case, record | {"export_options": export_options})


def write_edited_case(name, predictor, record):
    case = create_case(name)
    predictor.save(case.bundle_path)
    return write_record(case, record)


def write_optimized_case(name, run, record, search_config=None):
    case = create_case(name)
    options = {"optimize": "cpu", "max_drop": 100, "device": "cpu", "search_config": search_config}
    export(run, case.bundle_path, **options)
    return write_record(case, record)


def write_image_cases():
    record = {
        "samples": list_images("test/*.png"),
        "new_class_examples": list_images("examples/*.png"),
    }
    named_record = record | {"new_class_descriptions": [None]}
    names = dict.fromkeys(list_color_names())
    attributes = describe_colors()
    options = {"device": "cpu", "encoder": TOWERS}
    settings = SETTINGS | {"text_weight": 0.5}

    run = train(IMAGES / "train", names, settings=settings, **options)
    assert any(key.startswith("prior.") for key in run.head.to_stored())
    write_run_case("text-prior", run, named_record, with_text_encoder=True)
    manifest = write_optimized_case("text-prior-int8", run, record, SearchConfig(use_cascade=False))
    assert manifest["input"]["precision"] == "int8"

    write_run_case("prompts", train(None, names, **options), record)
    run = train(IMAGES / "train", names, unseen=list(names)[6:], settings=SETTINGS, **options)
    assert write_run_case("prompts-with-samples", run, record)["method"] == "prompts"

    options["encoder"] = f"{VIT},{TOWERS}"
    run = train(IMAGES / "train", [attributes, names], settings=settings, **options)
    write_run_case("fused-text-prior", run, record)

    run = train(IMAGES / "train", attributes, settings=SETTINGS, encoder=VIT, device="cpu")
    config = SearchConfig(fine_fractions=(0.3,), min_distillation_size=8)
    write_optimized_case("cascade", run, record, config)
    assert Predictor("cascade/model.zsl", "cpu").pipeline.manifest.input.cascade


def write_region_case():
    """Write a case whose training samples are boxes."""
    rows = [[path, Path(path).parent.name, 2, 1, 14, 15] for path in list_images("train/*/*.png")]
    path = write_rows("regions.csv", [["path", "label", "x_min", "y_min", "x_max", "y_max"], *rows])
    run = train(path, describe_colors(), settings=SETTINGS, encoder=VIT, device="cpu")
    assert run.record.boxes
    write_run_case("regions", run, {"samples": list_images("test/*.png")})


def write_intensity_case():
    """Write a case of 16-bit images that use a narrow part of their range."""
    random = np.random.default_rng(0)
    classes = {f"level-{level}": {"level": level, "rest": 7 - level} for level in range(7)}
    samples = []
    for level, name in enumerate(classes):
        paths = [Path("images", "test", f"{name}.png")]
        paths += [Path("images", "train", name, f"{index}.png") for index in range(3)]
        for path in paths[: 1 if level in (2, 5) else None]:
            path.parent.mkdir(parents=True, exist_ok=True)
            values = 20_000 + 100 * level + random.normal(0, 20, (8, 8))
            Image.fromarray(values.astype(np.uint16)).save(path)
        samples.append(paths[0].as_posix())
    run = train("images/train", classes, settings=SETTINGS, encoder=VIT, device="cpu")
    record = {"samples": samples}
    assert write_run_case("intensity-range", run, record)["input"]["intensity_range"]


def write_table_cases(temporary_directory):
    """Write a table's case, whose first column is in percent, and bundles that derive from it."""
    data = create_synthetic_data(seen=10, unseen=3, attributes=5, feature_dim=6, count=40)
    columns = ["load", "pressure (bar)", *data.columns[2:]]

    def format_cells(row):
        return [f"{100 * row[0]:.1f}%", *(f"{value:.3f}" for value in row[1:])]

    rows = [[*format_cells(row), label] for row, label in zip(*data.train, strict=True)]
    path = write_rows(temporary_directory / "samples.csv", [[*columns, "label"], *rows])
    rows = [[name, *values.values()] for name, values in data.classes.items()]
    header = ["class", *next(iter(data.classes.values()))]
    classes_path = write_rows(temporary_directory / "classes.csv", [header, *rows])
    features, labels = data.test
    record = {
        "samples": [dict(zip(columns, format_cells(row), strict=True)) for row in features[::67]],
        "new_class_descriptions": [dict.fromkeys(header[1:], 0.5)],
        "new_class_examples": (features[:2] + 3).tolist(),
    }
    run = train(path, classes_path, method="prototype", settings=SETTINGS, device="cpu")
    manifest = write_run_case("table-schema", run, record)
    assert manifest["input"]["schema"][0]["has_percent_sign"]

    predictor = Predictor("table-schema/model.zsl", "cpu")
    predictor.calibrate(features, labels, precision=0.8, false_alarm_rate=0.02)
    assert write_edited_case("calibrated", predictor, record)["calibration"]["min_confidence"]

    predictor = Predictor("table-schema/model.zsl", "cpu")
    predictor.adapt(features)
    predictor.add_class(data.unseen[0], examples=data.get_test_rows(data.unseen[0])[:3])
    predictor.remove_classes(predictor.classes[0])
    manifest = write_edited_case("edited", predictor, record)
    assert any(info.get("example_fingerprints") for info in manifest["classes"])


def create_monitor_record(simulate, row_count):
    """Return consecutive rows of normal operation, with sensor faults, and of an unseen fault."""
    rows = np.vstack([simulate(name, row_count, seed=99) for name in ("normal", PLANT_UNSEEN[0])])
    samples = [dict(zip(SENSORS, np.round(row, 3).tolist(), strict=False)) for row in rows.tolist()]
    samples[1][SENSORS[0]] = None
    samples[2][SENSORS[1]] = -9999
    return {"samples": samples}


def write_monitor_cases():
    options = {"unseen": PLANT_UNSEEN, "settings": SETTINGS, "method": "signature", "device": "cpu"}
    samples = create_samples(simulate_plant, PLANT_CLASSES, 120)
    record = create_monitor_record(simulate_plant, 6)
    record["new_class_descriptions"] = [dict.fromkeys("abcd", 1)]
    run = train(samples, PLANT_CLASSES, window=5, **options)
    assert write_run_case("monitor-window", run, record)["input"]["monitor"]["detector"]

    predictor = Predictor("monitor-window/model.zsl", "cpu")
    samples = create_samples(simulate_plant, PLANT_CLASSES, 120, seed=50)
    predictor.calibrate(samples, samples.labels, false_alarm_rate=0.05)
    write_edited_case("monitor-calibrated", predictor, record)

    run = train(
        create_samples(simulate_motor, PLANT_CLASSES, 400), PLANT_CLASSES, window=32, **options
    )
    manifest = write_run_case("monitor-spectrum", run, create_monitor_record(simulate_motor, 24))
    assert manifest["input"]["monitor"]["spectrum"]


def main():
    OUTPUT_DIRECTORY.mkdir()  # fails if it exists: a stored format is never generated again
    try:
        with tempfile.TemporaryDirectory() as directory, chdir(OUTPUT_DIRECTORY):
            os.environ["ZSL_CACHE"] = directory
            write_table_cases(Path(directory))
            write_monitor_cases()
            write_vit()
            write_color_model(Path(TOWERS), {name: get_color(name) for name in list_color_names()})
            write_region_case()
            write_intensity_case()
            write_image_cases()
    except BaseException:
        shutil.rmtree(OUTPUT_DIRECTORY)
        raise


if __name__ == "__main__":
    main()
