"""Checks the manual: its code runs, its links resolve and its signatures match the API.

The `sh` and `python` blocks of a page run in order, in a directory with the files that they name.
`console` blocks need a GPU, a cluster, a data set or an install. `py` blocks are signatures.
"""

import inspect
import pkgutil
import re
import shlex
import shutil

import pytest
import timm
from typer.main import get_command
from typer.testing import CliRunner

from tests.support.commands import ROOT
from tests.support.synthetic import list_photos, write_rows
from zsl_cli.main import app

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
RUNNABLE_BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SIGNATURE_BLOCK = re.compile(r"^### `([\w.]+)`$.*?^```py\n(.*?)^```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
RUNNABLE_PAGES = [page for page in PAGES if RUNNABLE_BLOCK.search(page.read_text(encoding="utf-8"))]
STUB_IMPORTS = "from __future__ import annotations\nfrom dataclasses import dataclass, field\n"
PUBLIC_NAMES = [
    "zsl_runtime.Predictor",
    "zsl_runtime.Prediction",
    "zsl_runtime.Predictions",
    "zsl_runtime.evaluate",
    "zsl_train.train",
    "zsl_train.load_text_encoder",
    "zsl_export.export",
    "zsl_export.compare",
    "zsl_train.ZeroShotClassifier",
]
IMAGE_SIZE = 64


@pytest.fixture
def manual_files(photo_directory, table_directory, tmp_path, monkeypatch):
    """Change to a directory with the files that the manual's code blocks name."""
    source_directories = {
        "photos": photo_directory / "train",
        "test-photos": photo_directory / "test",
        "new-photos": photo_directory / "test",
        "run": photo_directory / "run",
        "examples/teal": photo_directory / "test" / "colour 001",
    }
    source_files = {
        "classes.csv": photo_directory / "classes.csv",
        "model.zsl": photo_directory / "model.zsl",
        "plain.zsl": photo_directory / "model.zsl",
        "photo.jpg": list_photos(photo_directory / "test")[0],
        "readings.csv": table_directory / "samples.csv",
        "faults.csv": table_directory / "classes.csv",
    }
    for name, source in source_directories.items():
        shutil.copytree(source, tmp_path / name)
    for name, source in source_files.items():
        shutil.copy(source, tmp_path / name)
    write_rows(tmp_path / "new.csv", [["class", "red", "green", "blue"], ["teal", 0, 0.6, 0.6]])
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tiny_default_encoder(encoder_name, monkeypatch):
    """Make timm return the tiny encoder for every hub model, so that nothing is downloaded."""
    create_model = timm.create_model

    def create_tiny_model(name, **options):
        model = create_model(encoder_name, **options)
        if name != encoder_name:  # a small default size keeps encoding fast
            model.pretrained_cfg["input_size"] = (3, IMAGE_SIZE, IMAGE_SIZE)
        return model

    monkeypatch.setattr(timm, "create_model", create_tiny_model)


def run_shell_block(code):
    for line in code.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "zsl", line
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output


def list_anchors(page):
    """Return the fragments that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def load_documented_stub(public_name):
    """Return the function or class that the reference defines under the heading `public_name`."""
    namespace = {"__name__": __name__}
    exec(STUB_IMPORTS + dict(SIGNATURE_BLOCK.findall(REFERENCE))[public_name], namespace)
    return namespace[public_name.rpartition(".")[2]]


def list_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, repr(parameter.default)) for parameter in parameters]


@pytest.mark.parametrize("page", RUNNABLE_PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("manual_files", "tiny_default_encoder")
def test_code_blocks_run(page):
    namespace = {}
    for language, code in RUNNABLE_BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(code, namespace)
        else:
            run_shell_block(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in RELATIVE_LINK.findall(page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target), path


def test_reference_lists_every_option():
    commands = list(get_command(app).commands.values())
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        for parameter in command.params:
            name = parameter.opts[0]
            assert not name.startswith("--") or name in REFERENCE, name


def test_reference_has_signatures_of_exactly_the_public_names():
    assert [name for name, _ in SIGNATURE_BLOCK.findall(REFERENCE)] == PUBLIC_NAMES


@pytest.mark.parametrize("public_name", PUBLIC_NAMES)
def test_reference_signatures_match_the_code(public_name):
    documented = load_documented_stub(public_name)
    actual = pkgutil.resolve_name(public_name)
    assert list_parameters(documented) == list_parameters(actual)
    for name, method in inspect.getmembers(documented, inspect.isfunction):
        if not name.startswith("_"):
            assert list_parameters(method) == list_parameters(getattr(actual, name)), name
