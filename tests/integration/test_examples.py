"""Runs the Python programs in `examples/`."""

import subprocess
import sys

from tests.support.commands import ROOT


def run_example(script_name, *arguments, cwd):
    """Return the standard output of an example."""
    command = [sys.executable, ROOT / "examples" / script_name, *map(str, arguments)]
    return subprocess.check_output(command, cwd=cwd, text=True)


def test_own_photos_labels_a_new_photo(photo_directory, encoder_name, tmp_path):
    samples = photo_directory / "train"
    classes = photo_directory / "classes.csv"
    photo = photo_directory / "test" / "colour 222" / "0.jpg"
    output = run_example("own_photos.py", samples, classes, photo, encoder_name, cwd=tmp_path)
    assert "colour 222 (" in output


def test_fault_diagnosis_predicts_the_unseen_fault(tmp_path):
    assert run_example("fault_diagnosis.py", cwd=tmp_path) == "boiler leaks\n"


def test_new_method_classifies_unseen_classes(table_directory, tmp_path):
    samples = table_directory / "samples.csv"
    classes = table_directory / "classes.csv"
    zsl_accuracy = float(run_example("new_method.py", samples, classes, cwd=tmp_path))
    assert zsl_accuracy > 60
