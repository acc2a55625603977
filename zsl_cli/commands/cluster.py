"""`zsl cluster`: group samples of classes that have no descriptions."""

import csv
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from zsl_cli.options import (
    ColumnsOption,
    EncoderOption,
    EncodingOption,
    ImageSizeOption,
    JsonOption,
    LabelColumnOption,
    SamplesArgument,
    SeedOption,
    SheetOption,
    TorchDeviceOption,
    parse_columns,
)
from zsl_cli.output import print_json, print_message
from zsl_runtime import InputError
from zsl_runtime.inference.writers import escape_cell
from zsl_runtime.readers.boxes import name_region
from zsl_runtime.readers.datasets import read_samples
from zsl_runtime.readers.options import ReadOptions


def cluster_new_samples(
    samples_path: SamplesArgument,
    new_path: Annotated[
        Path, Argument(metavar="NEW", help="The samples to group; labels are optional.")
    ],
    cluster_count: Annotated[
        int | None,
        Option("--k", "-k", help="The number of clusters; by default, that of NEW's labels."),
    ] = None,
    encoder: EncoderOption = None,
    image_size: ImageSizeOption = None,
    device: TorchDeviceOption = "auto",
    seed: SeedOption = 0,
    as_json: JsonOption = False,
    encoding: EncodingOption = "utf-8",
    sheet: SheetOption = None,
    label_column: LabelColumnOption = None,
    columns: ColumnsOption = None,
) -> None:
    """Group samples of new classes, in a space learned from labelled ones.

    Example: zsl cluster photos unsorted-photos --k 5
    """
    from zsl_train.analysis.clustering import cluster_samples
    from zsl_train.encoders.extraction import extract_features
    from zsl_train.encoders.intensity import learn_intensity_range

    options = ReadOptions(encoding, sheet, parse_columns(columns), label_column)
    labeled = read_samples(samples_path, "train", options=options)
    new_samples = read_samples(
        new_path,
        "test",
        columns=labeled.columns,
        need_labels=False,
        options=options,
        schema=labeled.schema,
    )
    if cluster_count is None and not all(new_samples.labels):
        raise InputError(f"{new_path} has no labels, so give the number of clusters with --k.")
    intensity_range = learn_intensity_range(labeled.refs)
    labeled, new_samples = (
        extract_features(
            samples,
            encoder=encoder,
            image_size=image_size,
            device=device,
            intensity_range=intensity_range,
        )
        for samples in (labeled, new_samples)
    )
    cluster_count = cluster_count or len(set(new_samples.labels))
    result = cluster_samples(labeled, new_samples, cluster_count, seed)
    input_names = list(map(name_region, new_samples.refs)) or [
        f"{new_path}:{index + 1}" for index in range(len(new_samples))
    ]
    assignments = list(zip(input_names, result.clusters.tolist(), strict=True))
    rand_index = result.adjusted_rand_index
    if as_json:
        print_json({"adjusted_rand_index": rand_index, "clusters": dict(assignments)})
        return
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["input", "cluster"])
    writer.writerows([escape_cell(name), cluster_index] for name, cluster_index in assignments)
    if rand_index is not None:
        print_message(f"Adjusted Rand index against the labels: {rand_index:.3f}")
