"""The parts of `zsl predict` for regions and video: their options, and the steps of a job."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

from zsl_cli.options import validate_output_path
from zsl_runtime import InputError, Predictions, Predictor
from zsl_runtime.inference.clip_summary import ClipSummary, format_summaries, summarize_clips
from zsl_runtime.inference.pipeline import PredictionOptions
from zsl_runtime.inference.smoothing import Smoother
from zsl_runtime.inference.video_prediction import predict_video
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.preprocessing.image_inputs import ImageInputs, RegionOptions
from zsl_runtime.preprocessing.images import batch_images
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.readers.video import import_av, is_stream_address
from zsl_runtime.utils.files import write_atomically
from zsl_runtime.utils.names import format_names

log = logging.getLogger(__name__)

RECORD_SUFFIXES = (".csv", ".jsonl")

SourcesArgument = Annotated[
    list[str],  # a Path would merge the slashes of a URL
    Argument(
        metavar="INPUT...",
        help="Images, clips, directories, tables or arrays; camera:0 or a URL; - for stdin.",
    ),
]
DetectionsOption = Annotated[
    list[Path] | None,
    Option("--detections", help="Label the boxes in COCO or MegaDetector JSON, or in YOLO labels."),
]
DetectionThresholdOption = Annotated[
    float | None, Option(min=0, metavar="P", help="Skip less confident boxes; by default, 0.2.")
]
DetectionCategoriesOption = Annotated[
    str | None, Option(metavar="NAME,NAME", help="Label only these classes of the detector.")
]
TilesOption = Annotated[
    str | None, Option(metavar="COLUMNSxROWS", help="Label each tile of a grid, such as 3x3.")
]
TileOverlapOption = Annotated[
    float, Option(metavar="FRACTION", help="The part of a tile's side that its neighbour shares.")
]
EveryOption = Annotated[
    int | None, Option(min=1, metavar="FRAMES", help="Label one frame in this many.")
]
SmoothOption = Annotated[
    int, Option(min=1, metavar="FRAMES", help="Average the results of this many labelled frames.")
]
AnnotateOption = Annotated[
    Path | None,
    Option("--annotate", metavar="DIRECTORY", help="Write copies with the labelled boxes drawn."),
]
SummaryOption = Annotated[
    Path | None, Option("--summary", help="A .csv or .jsonl file of each clip's labels.")
]


class CameraOptions(NamedTuple):
    """The options of `zsl predict` that only a model of images takes."""

    regions: RegionOptions = RegionOptions()
    smooth: int = 1
    annotation_directory: Path | None = None
    summary_path: Path | None = None

    def validate(self, sources: Sequence[str], output_path: Path | None, engine: str) -> None:
        """Raise InputError for options that exclude each other."""
        other_paths = [*map(Path, sources), *filter(None, [output_path])]
        validate_output_path(self.summary_path, RECORD_SUFFIXES, other_paths)
        if (
            output_path
            and self.summary_path
            and output_path.resolve() == self.summary_path.resolve()
        ):
            raise InputError("--out and --summary must be different files.")
        if self.smooth > 1 and self.regions.detection_paths:
            raise InputError("--smooth excludes --detections, whose boxes move between frames.")
        has_file_options = output_path or self.annotation_directory or self.regions.detection_paths
        if any(map(is_stream_address, sources)) and (
            len(sources) > 1 or has_file_options or engine == "ray"
        ):
            raise InputError(
                "A camera or a stream is answered frame by frame on stdout, so it excludes other "
                "inputs, --out, --annotate, --detections and --engine ray. Redirect stdout to "
                "write a file."
            )


class CameraJob:
    """Reads a job's inputs, and smooths, draws and summarises its results. Rows pass through.

    Attributes:
        columns: The location columns of the records.
        input_options: The options to predict with, before `process_results`.
        warmup_count: The number of earlier samples that a smoothed record may depend on.
        is_stream: Whether the input is a camera or a stream, for `predict_stream`.
    """

    def __init__(
        self,
        predictor: Predictor,
        sources: Sequence[str],
        read_options: ReadOptions,
        prediction_options: PredictionOptions,
        options: CameraOptions,
        *,
        resume: bool,
    ) -> None:
        self._predictor = predictor
        self._sources = sources
        self._read_options = read_options
        self._options = options
        self._inputs = ImageInputs(sources, read_options, options.regions)
        self.is_stream = is_stream_address(sources[0])
        self._has_images = predictor.pipeline.manifest.input.has_encoder
        if self.is_stream or options != CameraOptions():
            predictor.get_image_preprocessor("Predicting regions or video")
        self.columns = self._inputs.list_columns() if self._has_images else ()
        self._has_video = "frame" in self.columns
        if self._has_video:
            import_av()  # fails before any output
        elif options.smooth > 1 or options.summary_path:
            raise InputError("--smooth and --summary are for videos, and no input is one.")
        self._smoother = Smoother(options.smooth, prediction_options)
        self.input_options = self._smoother.input_options
        tile_count = sum(columns * rows for columns, rows in options.regions.grids)
        # Each frame may be followed by the record of a damaged part.
        self.warmup_count = (options.smooth - 1) * (max(tile_count, 1) + 1)
        self._summaries: list[ClipSummary] = []
        self._annotator = None
        if options.annotation_directory:
            from zsl_runtime.inference.annotation import Annotator

            intensity_range = predictor.pipeline.manifest.input.intensity_range or None
            self._annotator = Annotator(self._inputs, options.annotation_directory, intensity_range)
        if resume and (
            options.summary_path or (self._annotator and not self._annotator.can_resume)
        ):
            raise InputError(
                "--resume excludes --summary, and --annotate of clips or of a table in which an "
                "image's rows are not adjacent. Run without --resume."
            )

    def read_batches(self) -> Iterator[Batch]:
        """Return lazy batches. The first is read now, so that empty input fails before output."""
        predictor = self._predictor
        if self._has_images:
            load_images = predictor.get_image_preprocessor("Predicting images").load_images
            samples = self._inputs.iter_samples(load_images, predictor.threads)
            batches = batch_images(samples, predictor.pipeline.batch_size)
        else:
            batches = predictor.batch_files(list(map(Path, self._sources)), self._read_options)
        first_batches = list(itertools.islice(batches, 1))
        if not first_batches and not (
            self._options.regions.detection_paths and self._inputs.list_files()
        ):
            raise InputError(f"There is no image or row in {format_names(self._sources)}.")
        return itertools.chain(first_batches, batches)

    def predict_locally(self, batches: Iterable[Batch]) -> Iterator[Predictions]:
        """Lazily predict `batches`. The regions of fewer images than threads use all cores too."""
        predictor = self._predictor
        pipeline = predictor.pipeline
        remaining = iter(batches)
        first_batches = list(itertools.islice(remaining, predictor.threads if self.columns else 0))
        if len(first_batches) < predictor.threads and any(
            len(batch.names) > pipeline.batch_size for batch in first_batches
        ):
            predict = partial(pipeline.predict, options=self.input_options, low_latency=True)
            return map(predict, first_batches)
        batches = itertools.chain(first_batches, remaining)
        return predictor.predict_batches(batches, self.input_options)

    def process_results(self, results: Iterable[Predictions]) -> Iterator[Predictions]:
        """Lazily smooth, draw and summarise the results of `read_batches`."""
        results = self._smoother.smooth_all(results, self._predictor.pipeline)
        if self._annotator:
            results = self._annotator.annotate(results)
        return self._summarize(results) if self._has_video else results

    def predict_stream(self) -> Iterator[Predictions]:
        """Lazily predict a camera or a stream, until it ends or the user interrupts."""
        predictor = self._predictor
        results = predict_video(
            predictor.pipeline,
            predictor.get_image_preprocessor("Predicting a stream"),
            self._sources[0],
            self._options.regions,
            self._smoother,
            predictor.threads,
        )
        return self._summarize(_stop_at_interrupt(results))

    def _summarize(self, results: Iterable[Predictions]) -> Iterator[Predictions]:
        yield from summarize_clips(results, self._report_summary)
        if path := self._options.summary_path:
            as_json = path.suffix.lower() == ".jsonl"
            write_atomically(path, format_summaries(self._summaries, as_json=as_json))

    def _report_summary(self, summary: ClipSummary) -> None:
        log.info("%s", summary.format_line())
        if self._options.summary_path:
            self._summaries.append(summary)


def _stop_at_interrupt(results: Iterable[Predictions]) -> Iterator[Predictions]:
    with suppress(KeyboardInterrupt):  # the usual end of a live source
        yield from results
