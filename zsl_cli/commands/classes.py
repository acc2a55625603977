"""`zsl classes`: list, add and remove a model's classes without retraining it."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option, Typer

from zsl_cli.options import (
    BUNDLE_SUFFIXES,
    CLASSES_HELP,
    DeviceOption,
    DropTextEncoderOption,
    EncodingOption,
    JsonOption,
    LabelColumnOption,
    ModelArgument,
    OutputBundleOption,
    SheetOption,
    validate_output_path,
)
from zsl_cli.output import print_json, print_result, print_table
from zsl_runtime import InputError, Predictor
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.manifest import TextEncoderSpec
from zsl_runtime.bundle.run_directory import lock_run_directory
from zsl_runtime.classes.text_encoders import TextEncoderLoader
from zsl_runtime.evaluation.evaluator import read_labeled_samples
from zsl_runtime.preprocessing.text import TextEncoder
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.utils.files import lock_output
from zsl_runtime.utils.names import format_names

app = Typer(no_args_is_help=True, help="List, add or remove a model's classes.")


@app.command("list")
def list_classes(model_path: ModelArgument, as_json: JsonOption = False) -> None:
    """List a bundle's classes.

    Example: zsl classes list model.zsl
    """
    class_infos = Bundle.load(model_path).manifest.classes
    if as_json:
        print_json(
            [
                msgspec.structs.replace(info, example_fingerprints=msgspec.UNSET)
                for info in class_infos
            ]
        )
        return
    rows = (
        [info.name, "seen" if info.seen else "unseen", info.described, info.example_count]
        for info in class_infos
    )
    print_table(rows, header=["class", "status", "described", "examples"])


@app.command("add")
def add_classes(
    model_path: Annotated[Path, Argument(metavar="MODEL", help="A bundle, or a run directory.")],
    output_path: OutputBundleOption,
    class_paths: Annotated[list[Path] | None, Option("--classes", help=CLASSES_HELP)] = None,
    examples_path: Annotated[
        Path | None, Option("--examples", help="Labelled samples of listed or new classes.")
    ] = None,
    replace: Annotated[bool, Option("--replace", help="Overwrite existing descriptions.")] = False,
    text_encoder: Annotated[
        str | None,
        Option(metavar="NAME|DIR", help="The text model of a bundle that does not hold it."),
    ] = None,
    drop_text_encoder: DropTextEncoderOption = False,
    device: DeviceOption = "auto",
    encoding: EncodingOption = "utf-8",
    sheet: SheetOption = None,
    label_column: LabelColumnOption = None,
) -> None:
    """Add classes from descriptions, examples or both.

    Example: zsl classes add model.zsl --classes new.csv --out model-2.zsl
    """
    if not class_paths and not examples_path:
        raise InputError("Give --classes, --examples or both.")
    options = ReadOptions(encoding, sheet, label_column=label_column)
    if model_path.is_dir():
        if examples_path or replace or text_encoder or drop_text_encoder:
            raise InputError("A run takes only new --classes. Export it, and change the bundle.")
        with lock_run_directory(output_path):
            from zsl_train import Run

            Run.load(model_path).add_classes(class_paths or [], options).save(output_path)
        print_result(f"Wrote the run {output_path}.")
        return
    validate_output_path(output_path, BUNDLE_SUFFIXES)
    with lock_output(output_path):  # before loading, as the output may be the model itself
        bundle = Bundle.load(model_path)
        loader = _create_text_encoder_loader(bundle, text_encoder)
        predictor = Predictor(bundle, device, text_encoder=loader)
        previous_count = len(predictor.classes)
        if class_paths:
            predictor.add_classes(*class_paths, replace=replace, encoding=encoding, sheet=sheet)
        if examples_path:
            examples = read_labeled_samples(predictor, examples_path, "train", options=options)
            predictor.add_examples(examples, examples.labels)
        predictor.save(output_path, drop_text_encoder=drop_text_encoder)
    added_names = format_names(predictor.classes[previous_count:]) or "none"
    print_result(f"Wrote {output_path}, with {len(predictor.classes)} classes. New: {added_names}.")


def _create_text_encoder_loader(bundle: Bundle, name: str | None) -> TextEncoderLoader | None:
    """Return a loader of PyTorch's text model, or None if the bundle's own is to be used."""
    if name is None and (bundle.has_text_encoder or not find_spec("transformers")):
        return None

    def load_encoder(spec: TextEncoderSpec) -> TextEncoder:
        from zsl_train import load_text_encoder  # slow, and most classes need no text encoder

        return load_text_encoder(name)(spec)

    return load_encoder


@app.command("remove")
def remove_classes(
    model_path: ModelArgument,
    class_names: Annotated[list[str], Argument(metavar="NAME...")],
    output_path: OutputBundleOption,
    drop_text_encoder: DropTextEncoderOption = False,
) -> None:
    """Remove classes.

    Example: zsl classes remove model.zsl okapi --out model-2.zsl
    """
    validate_output_path(output_path, BUNDLE_SUFFIXES)
    with lock_output(output_path):
        predictor = Predictor(model_path, "cpu")
        predictor.remove_classes(*class_names)
        predictor.save(output_path, drop_text_encoder=drop_text_encoder)
    print_result(f"Wrote {output_path}, with {len(predictor.classes)} classes.")
