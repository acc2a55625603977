"""`zsl predict`: stream one record for each input, to stdout or to a resumable file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

from typer import Exit, Option

from zsl_cli.commands.predict_camera import (
    RECORD_SUFFIXES,
    AnnotateOption,
    CameraJob,
    CameraOptions,
    DetectionCategoriesOption,
    DetectionsOption,
    DetectionThresholdOption,
    EveryOption,
    SmoothOption,
    SourcesArgument,
    SummaryOption,
    TileOverlapOption,
    TilesOption,
)
from zsl_cli.commands.predict_monitor import (
    STANDARD_INPUT,
    iter_records,
    keep_columns,
    predict_live,
    validate_monitor_options,
    write_events,
)
from zsl_cli.options import (
    BatchSizeOption,
    CudaGraphsOption,
    DecoderOption,
    DeviceOption,
    EncodingOption,
    GammaOption,
    MinConfidenceOption,
    ModelArgument,
    RejectRateOption,
    SheetOption,
    ThreadsOption,
    parse_class_names,
    parse_columns,
    validate_output_path,
)
from zsl_cli.output import EXIT_PARTIAL_FAILURE, print_message, write_stdout
from zsl_runtime import InputError, Predictions, Predictor
from zsl_runtime.bundle.manifest import Mode
from zsl_runtime.inference.events import EventDetector
from zsl_runtime.inference.pipeline import PredictionOptions
from zsl_runtime.inference.record_columns import ExtraColumns
from zsl_runtime.inference.writers import RecordFormat, RecordWriter
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.preprocessing.image_inputs import RegionOptions
from zsl_runtime.readers.boxes import parse_grids
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.utils.files import lock_output
from zsl_runtime.utils.progress import track_progress


def predict_labels(
    model_path: ModelArgument,
    sources: SourcesArgument,
    mode: Annotated[Mode, Option(help="Choose among all, unseen or seen classes.")] = "gzsl",
    top_k: Annotated[int, Option(min=1, help="Also list this many best classes.")] = 1,
    explain: Annotated[bool, Option("--explain", help="List what favours the prediction.")] = False,
    output_path: Annotated[
        Path | None, Option("--out", help="A .csv or .jsonl file; by default, stdout.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON lines instead of CSV.")] = False,
    resume: Annotated[bool, Option("--resume", help="Continue a killed job's --out.")] = False,
    only: Annotated[
        list[str] | None,
        Option(metavar="NAME,NAME", help="Choose among these classes. May be repeated."),
    ] = None,
    kept_columns: Annotated[
        str | None,
        Option("--keep-columns", metavar="A,B", help="Copy these columns into each record."),
    ] = None,
    events: Annotated[
        bool, Option("--events", help="Write a record for each alarm, instead of each row.")
    ] = False,
    detection_paths: DetectionsOption = None,
    detection_threshold: DetectionThresholdOption = None,
    detection_categories: DetectionCategoriesOption = None,
    tiles: TilesOption = None,
    tile_overlap: TileOverlapOption = 0.0,
    every: EveryOption = None,
    smooth: SmoothOption = 1,
    annotation_directory: AnnotateOption = None,
    summary_path: SummaryOption = None,
    min_confidence: MinConfidenceOption = None,
    reject_rate: RejectRateOption = None,
    gamma: GammaOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    batch_size: BatchSizeOption = None,
    decoder: DecoderOption = "pillow",
    cuda_graphs: CudaGraphsOption = False,
    engine: Annotated[Literal["local", "ray"], Option(help="Ray distributes the work.")] = "local",
    address: Annotated[str | None, Option(help="A Ray cluster to join; by default none.")] = None,
    workers: Annotated[int | None, Option(min=1, help="Ray actors; by default one a core.")] = None,
    encoding: EncodingOption = "utf-8",
    sheet: SheetOption = None,
) -> None:
    """Label images, regions, video frames or rows, one record each, in order.

    Example: zsl predict model.zsl new-photos --out labels.csv
    """
    input_paths = list(map(Path, sources))
    validate_output_path(output_path, RECORD_SUFFIXES, input_paths)
    region_options = RegionOptions(
        grids=() if tiles is None else parse_grids(tiles),
        tile_overlap=tile_overlap,
        detection_paths=tuple(map(str, detection_paths or ())),
        detection_threshold=detection_threshold,
        detection_categories=parse_columns(detection_categories),
        every=every,
    )
    camera_options = CameraOptions(region_options, smooth, annotation_directory, summary_path)
    camera_options.validate(sources, output_path, engine)
    if (resume and output_path is None) or (engine != "ray" and (address or workers)):
        raise InputError("--resume needs --out, and --address and --workers need --engine ray.")
    is_live = STANDARD_INPUT in input_paths
    validate_monitor_options(input_paths, output_path, events=events, resume=resume, engine=engine)
    as_json = output_path.suffix.lower() == ".jsonl" if output_path else as_json
    read_options = ReadOptions(encoding, sheet)
    # With Ray, the workers use `device`, and this process only reads the inputs.
    local_device = "cpu" if engine == "ray" else device
    local_decoder = "pillow" if engine == "ray" else decoder

    def predict_batches(remaining_batches: Iterable[Batch]) -> Iterator[Predictions]:
        if engine == "local":
            results = job.predict_locally(remaining_batches)
        else:
            from zsl_runtime.inference.ray_executor import stream_predictions

            results = stream_predictions(
                predictor.bundle,
                remaining_batches,
                job.input_options,
                device,
                address,
                workers,
                threads,
                batch_size=batch_size,
                decoder=decoder,
                cuda_graphs=cuda_graphs,
            )
        return _track_predictions(job.process_results(results))

    with lock_output(output_path):
        predictor = Predictor(
            model_path,
            local_device,
            threads=threads,
            reject_rate=reject_rate,
            gamma=gamma,
            min_confidence=min_confidence,
            batch_size=batch_size,
            decoder=local_decoder,
            cuda_graphs=cuda_graphs,
        )
        class_names = parse_class_names(only, predictor.pipeline.bank.index) if only else None
        options = PredictionOptions(mode=mode, top_k=top_k, explain=explain, only=class_names)
        predictor.pipeline.get_rule(mode, class_names)  # raises before Ray or a file is started
        kept_names = keep_columns(predictor, parse_columns(kept_columns))
        extra_columns = ExtraColumns.create(predictor.pipeline.manifest.input, explain, kept_names)
        job = CameraJob(predictor, sources, read_options, options, camera_options, resume=resume)
        extra_columns = extra_columns._replace(location_columns=job.columns)
        record_format = RecordFormat(options, as_json, extra_columns)
        if local_device == "auto":
            print_message(f"Device: {predictor.device}")
        if is_live:
            error_count = predict_live(predictor, record_format, encoding, events=events)
        elif job.is_stream and not events:
            error_count = _print_records(job.predict_stream(), record_format)
        elif events:
            detector = EventDetector.create(predictor.pipeline, reports_open=False)
            records = iter_records(predict_batches(job.read_batches()))
            error_count = write_events(records, detector, kept_names, output_path, as_json=as_json)
        elif output_path:
            writer = RecordWriter(
                output_path,
                record_format,
                predictor.bundle.manifest,
                resume=resume,
                read_options=read_options,
                job_options=[smooth] if smooth > 1 else [],
                warmup_count=job.warmup_count,
            )
            writer.write(job.read_batches(), predict_batches)
            error_count = writer.checkpoint.error_count
            print_message(f"Wrote {writer.checkpoint.record_count} records to {output_path}.")
        else:
            error_count = _print_records(predict_batches(job.read_batches()), record_format)
    if error_count:
        print_message(f"{error_count} of the inputs could not be read; their records say why.")
        raise Exit(EXIT_PARTIAL_FAILURE)


def _track_predictions(results: Iterable[Predictions]) -> Iterator[Predictions]:
    with track_progress(None, "Predicting") as progress_bar:
        for predictions in results:
            progress_bar.update(len(predictions))
            yield predictions


def _print_records(results: Iterable[Predictions], record_format: RecordFormat) -> int:
    """Write the records to stdout, and return the number of unreadable inputs."""
    error_count = 0
    # The header is written with the first batch, so that an early error leaves stdout empty.
    header = record_format.format_header()
    for predictions in results:
        write_stdout(header + record_format.format_records(predictions))
        header = b""
        error_count += len(predictions.errors)
    write_stdout(header)  # if there is no record
    return error_count
