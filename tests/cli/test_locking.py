"""A command locks its output before it reads any input."""

import os
import shutil

import pytest
from typer.testing import CliRunner

from tests.support.commands import run_zsl
from tests.support.locks import lock_in_subprocess
from zsl_cli.commands import classes
from zsl_cli.main import app
from zsl_runtime import InputError, Predictor
from zsl_runtime.utils.files import OutputLockedError


@pytest.mark.parametrize(
    ("command", "locked_name"),
    [
        ("predict absent.zsl absent --out out.csv", "out.csv"),
        ("classes add absent.zsl --classes absent --out out.zsl", "out.zsl"),
        ("classes add . --classes absent --out run", "run/run.json"),
        ("classes remove absent.zsl name --out out.zsl", "out.zsl"),
        ("adapt absent.zsl absent --out out.zsl", "out.zsl"),
        ("export absent --out out.zsl", "out.zsl"),
        ("embed absent --out out.npz", "out.npz"),
        ("evaluate absent.zsl absent --report out.html", "out.html"),
        ("compare absent --classes absent --report out.html", "out.html"),
        ("train absent --classes absent --out run", "run/run.json"),
    ],
)
def test_command_refuses_locked_output_first(tmp_path, monkeypatch, command, locked_name):
    with lock_in_subprocess(tmp_path / locked_name):
        monkeypatch.chdir(tmp_path)
        with pytest.raises(OutputLockedError, match=command.split()[-1]):
            CliRunner().invoke(app, command.split(), catch_exceptions=False)


def test_train_refuses_foreign_record_first(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    arguments = ["train", "absent", "--classes", "absent", "--out", str(tmp_path)]
    with pytest.raises(InputError, match="not the record of a zsl run"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_in_place_edit_holds_lock_from_load_to_save(table_directory, tmp_path, monkeypatch):
    model_path = tmp_path / "model.zsl"
    shutil.copyfile(table_directory / "model.zsl", model_path)
    first_name, second_name, *other_names = Predictor(model_path).classes
    save_predictor = Predictor.save

    def run_second_job_and_save(predictor, path, **options):
        process = run_zsl("classes", "remove", path, second_name, "--out", path, status=2)
        assert "Another job is writing" in process.stderr
        save_predictor(predictor, path, **options)

    monkeypatch.setattr(Predictor, "save", run_second_job_and_save)
    classes.remove_classes(model_path, [first_name], model_path)
    assert Predictor(model_path).classes == [second_name, *other_names]
    assert os.listdir(tmp_path) == ["model.zsl"]
