"""`zsl demo`: train, export, predict and evaluate on a generated data set."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from zsl_cli.commands.evaluate import evaluate_model
from zsl_cli.commands.export import export_model
from zsl_cli.commands.predict import predict_labels
from zsl_cli.commands.train import train_model
from zsl_cli.options import EncoderOption
from zsl_cli.output import print_result
from zsl_runtime import InputError
from zsl_runtime.utils.files import lock_output

_IMAGE_SIZE = 112  # the digits have 8×8 pixels, so a larger input would only be slower


def run_demo(
    output_directory: Annotated[
        Path, Option("--out", help="The directory for the data and the model.")
    ] = Path("zsl-demo"),
    encoder: EncoderOption = None,
) -> None:
    """Train, export and predict on a toy data set: coloured digits, some unseen in training.

    Example: zsl demo --out zsl-demo
    """
    from zsl_train.data.synthetic import README_NAME

    has_files = output_directory.exists() and any(output_directory.iterdir())
    if has_files and not (output_directory / README_NAME).exists():
        raise InputError(
            f"{output_directory} contains other files. Choose a new directory with --out."
        )
    with lock_output(output_directory / README_NAME, display_name=output_directory):
        _run_demo_steps(output_directory, encoder)


def _run_demo_steps(output_directory: Path, encoder: str | None) -> None:
    from zsl_train.data.synthetic import write_digits_dataset

    print_result("This is a toy data set: scikit-learn's handwritten digits, in four colours.")
    print_result("Some digit-colour pairs have a description but no training image.")
    image_paths = write_digits_dataset(output_directory)
    train_directory = output_directory / "train"
    test_directory = output_directory / "test"
    classes_path = output_directory / "classes.csv"
    run_directory = output_directory / "run"
    model_path = output_directory / "model.zsl"

    train_options = ["--classes", classes_path, "--image-size", _IMAGE_SIZE, "--out", run_directory]
    _print_command("train", train_directory, *train_options)
    train_model(
        run_directory, [train_directory], [classes_path], encoder=encoder, image_size=_IMAGE_SIZE
    )
    _print_command("export", run_directory, "--out", model_path, "--optimize", "int8")
    export_model(run_directory, model_path, optimize="int8")
    print_result("`--optimize cpu` also tries smaller inputs and cascades, and takes longer.")
    _print_command("predict", model_path, *image_paths)
    predict_labels(model_path, list(map(str, image_paths)))
    _print_command("evaluate", model_path, test_directory)
    evaluate_model(model_path, test_directory)
    print_result(f"\nFor your own data, copy the layout of {train_directory} and {classes_path}.")


def _print_command(*arguments: object) -> None:
    print_result(f"\n$ zsl {shlex.join(map(str, arguments))}")
