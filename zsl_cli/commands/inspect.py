"""`zsl inspect`: diagnose class descriptions before training."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from zsl_cli.options import (
    ClassesOption,
    ColumnsOption,
    EncoderOption,
    EncodingOption,
    ImageSizeOption,
    JsonOption,
    LabelColumnOption,
    SheetOption,
    TextEncoderOption,
    TorchDeviceOption,
    UnseenOption,
    parse_columns,
)
from zsl_cli.output import print_json, print_result
from zsl_runtime.readers.options import ReadOptions


def inspect_classes(
    class_paths: ClassesOption,
    samples_path: Annotated[
        Path | None, Argument(metavar="[SAMPLES]", help="As for train.")
    ] = None,
    unseen: UnseenOption = None,
    encoder: EncoderOption = None,
    image_size: ImageSizeOption = None,
    text_encoder: TextEncoderOption = None,
    device: TorchDeviceOption = "auto",
    as_json: JsonOption = False,
    encoding: EncodingOption = "utf-8",
    sheet: SheetOption = None,
    label_column: LabelColumnOption = None,
    columns: ColumnsOption = None,
) -> None:
    """Check, before training, whether the class descriptions can work.

    Example: zsl inspect photos --classes classes.csv
    """
    from zsl_train.analysis.diagnostics import inspect_descriptions
    from zsl_train.data.loading import DataConfig

    config = DataConfig(
        unseen=unseen or (),
        encoder=encoder,
        image_size=image_size,
        text_encoder=text_encoder,
        read_options=ReadOptions(encoding, sheet, parse_columns(columns), label_column),
    )
    inspection = inspect_descriptions(samples_path, class_paths, config, device=device)
    if as_json:
        print_json(asdict(inspection))
        return
    print_result(f"{inspection.seen_classes} seen and {inspection.unseen_classes} unseen classes.")
    if inspection.in_span:
        class_name, fraction = min(inspection.in_span.items(), key=lambda item: item[1])
        print_result(
            f"The seen classes span at least {fraction:.0%} of each unseen description; "
            f"the lowest is {class_name!r}."
        )
    if inspection.consistency is not None:
        print_result(
            f"Relationship consistency: {inspection.consistency:.3f}, against "
            f"{inspection.consistency_by_chance:.3f} with shuffled descriptions. Higher is better."
        )
    for finding in inspection.findings:
        print_result(f"- {finding.problem} {finding.advice}")
    if not inspection.findings:
        print_result("No problem was found.")
