"""Arguments and options that several commands share, and their validation.

Typer derives an option's flag from the parameter's name, unless the annotation gives one.
"""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from zsl_runtime.backends.options import DecoderName, Device
from zsl_runtime.errors import InputError
from zsl_runtime.utils.names import NameIndex

BUNDLE_SUFFIXES = (".zsl",)
REPORT_SUFFIXES = (".html", ".htm")
CLASSES_HELP = (
    "An attribute table, a directory of articles, word vectors or names. May be repeated."
)

# Inputs and outputs.
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A .zsl bundle.")]
SamplesArgument = Annotated[
    Path,
    Argument(
        metavar="SAMPLES",
        help="A directory with a subdirectory for each class, a table, an .npz or a .mat.",
    ),
]
WindowOption = Annotated[
    int, Option(metavar="ROWS", help="Use statistics of this many consecutive sensor rows.")
]
FalseAlarmRateOption = Annotated[
    float | None,
    Option(metavar="RATE", help="The fraction of normal rows that may raise an alarm: 0.01."),
]
NormalClassOption = Annotated[
    str | None, Option(help="The class of normal operation, if it is not called 'normal'.")
]
InputsArgument = Annotated[
    list[Path],
    Argument(metavar="INPUT...", help="Images, directories, tables or arrays; - for stdin."),
]
ClassesOption = Annotated[list[Path], Option("--classes", help=CLASSES_HELP)]
OptionalClassesOption = Annotated[
    list[Path] | None,
    Option("--classes", help=f"{CLASSES_HELP} By default, the labels are the descriptions."),
]
OutputBundleOption = Annotated[Path, Option("--out", help="The bundle to write.")]
ReportOption = Annotated[Path | None, Option("--report", help="Also write an HTML report.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]

# Commands that read tables or text.
EncodingOption = Annotated[str, Option(help="The codec of text files, such as cp1252 or utf-16.")]
SheetOption = Annotated[str | None, Option(help="The sheet of a workbook that has several.")]
LabelColumnOption = Annotated[str | None, Option(help="The column of labels, if not 'label'.")]
ColumnsOption = Annotated[
    str | None,
    Option(metavar="NAME,NAME", help="The sensor columns; by default, selected automatically."),
]

# Commands that run a bundle.
DeviceOption = Annotated[Device, Option(help="The device that runs the encoder.")]
ThreadsOption = Annotated[int | None, Option(min=1, help="By default, all usable cores.")]
BatchSizeOption = Annotated[
    int | None, Option(min=1, help="The most samples in a batch; by default, sized to the device.")
]
CudaGraphsOption = Annotated[bool, Option("--cuda-graphs", help="Replay a captured graph.")]
DecoderOption = Annotated[DecoderName, Option(help="nvimgcodec decodes JPEG files on the GPU.")]
RejectRateOption = Annotated[
    float | None,
    Option(help="The fraction of listed classes' samples that may be rejected as unknown."),
]
GammaOption = Annotated[
    float | None, Option(help="The gate's threshold. Higher favours unseen classes.")
]
MinConfidenceOption = Annotated[
    float | None,
    Option(metavar="P", help="Answer unknown below this confidence; 0 disables a stored value."),
]
DropTextEncoderOption = Annotated[
    bool, Option("--drop-text-encoder", help="Write the bundle without its text encoder.")
]

# Commands that use PyTorch.
TorchDeviceOption = Annotated[
    str, Option(metavar="auto|cpu|cuda", help="The device that PyTorch uses.")
]
EncoderOption = Annotated[
    str | None,
    Option(
        help="A timm or CLIP-style model's name, or two as A,B. By default SigLIP 2 for classes "
        "with names or texts, and otherwise DINOv2-S."
    ),
]
ImageSizeOption = Annotated[int | None, Option(help="The encoder's input size, in pixels.")]
PartsOption = Annotated[int, Option(min=0, help="Append the features of an N×N grid of regions.")]
TextEncoderOption = Annotated[
    str | None,
    Option(help="A Hugging Face model for names and texts (by default the encoder's), or tfidf."),
]
UnseenOption = Annotated[
    str | None, Option(metavar="NAME,NAME|FILE", help="Classes whose samples are withheld.")
]
SettingsOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Fix a setting.")
]
SeedOption = Annotated[int, Option(min=0, help="The random seed of the folds and of training.")]


def parse_columns(columns: str | None) -> tuple[str, ...]:
    """Parse the value of `--columns` as one CSV row, so that a quoted name may contain a comma."""
    rows = csv.reader((columns or "").splitlines(), skipinitialspace=True)
    return tuple(name.strip() for row in rows for name in row if name.strip())


def parse_class_names(values: Sequence[str], classes: NameIndex) -> tuple[str, ...]:
    """Parse the values of `--only`. Each is one of `classes`, or else a CSV row of names."""
    return tuple(
        name
        for value in values
        for name in ([value] if classes.get(value) is not None else parse_columns(value))
    )


def parse_settings(assignments: Sequence[str] | None) -> dict[str, str]:
    """Parse the KEY=VALUE strings of `--set`. The last value of a repeated key applies."""
    settings = {}
    for assignment in assignments or []:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}.")
        settings[key] = value
    return settings


def validate_output_path(
    path: Path | None, suffixes: Sequence[str], input_paths: Sequence[Path] = ()
) -> None:
    """Check an output path before any work is done. None, for no output file, is valid.

    Raises:
        InputError: `path` is a directory, has none of `suffixes`, or is one of `input_paths`.
    """
    if path is None:
        return
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{path}: this must be a file whose name ends in {' or '.join(suffixes)}.")
    if path.exists() and any(other.exists() and path.samefile(other) for other in input_paths):
        raise InputError(f"{path} is also an input, and would be overwritten. Choose another name.")
