"""`zsl embed`: extract image features to a file."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from zsl_cli.options import (
    EncoderOption,
    EncodingOption,
    ImageSizeOption,
    LabelColumnOption,
    PartsOption,
    SamplesArgument,
    SheetOption,
    TorchDeviceOption,
    validate_output_path,
)
from zsl_cli.output import EXIT_PARTIAL_FAILURE, print_result
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.utils.files import lock_output


def embed_images(
    samples_path: SamplesArgument,
    output_path: Annotated[Path, Option("--out", help="The .npz file to write.")],
    encoder: EncoderOption = None,
    image_size: ImageSizeOption = None,
    parts: PartsOption = 0,
    device: TorchDeviceOption = "auto",
    encoding: EncodingOption = "utf-8",
    sheet: SheetOption = None,
    label_column: LabelColumnOption = None,
) -> None:
    """Write the features of images, with their labels, as .npz.

    Example: zsl embed photos --out features.npz
    """
    validate_output_path(output_path, [".npz"], [samples_path])
    with lock_output(output_path):
        from zsl_train.encoders.extraction import write_features

        written_count, skipped_count = write_features(
            samples_path,
            output_path,
            encoder=encoder,
            image_size=image_size,
            parts=parts,
            device=device,
            options=ReadOptions(encoding, sheet, label_column=label_column),
        )
    print_result(f"Wrote the features of {written_count} samples to {output_path}.")
    if skipped_count:
        raise Exit(EXIT_PARTIAL_FAILURE)
