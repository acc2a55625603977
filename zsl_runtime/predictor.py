"""The runtime's main class, which predicts with a bundle and edits its classes."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, get_args

import msgspec
import numpy as np

from zsl_runtime.backends.head import EmbeddedBatch
from zsl_runtime.backends.options import BackendOptions, DecoderName, Device
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.class_bank import ClassBank
from zsl_runtime.bundle.manifest import MAX_REJECT_RATE, Calibration, Mode
from zsl_runtime.bundle.summary import summarize_bundle
from zsl_runtime.classes import editing
from zsl_runtime.classes.adaptation import adapt_classes, adapt_pipeline
from zsl_runtime.classes.field_samples import score_field_samples
from zsl_runtime.classes.monitor_calibration import recalibrate_monitor
from zsl_runtime.classes.recalibration import CalibrationTargets, recalibrate
from zsl_runtime.classes.text_encoders import TextEncoderLoader
from zsl_runtime.errors import InputError
from zsl_runtime.inference.monitor_pipeline import MonitorPipeline, add_monitor
from zsl_runtime.inference.pipeline import Pipeline, PredictionOptions, flatten_names
from zsl_runtime.inference.smoothing import Smoother
from zsl_runtime.inference.streaming import Stream, StreamPool, open_stream
from zsl_runtime.inference.video_prediction import predict_video
from zsl_runtime.preprocessing import create_preprocessor
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.preprocessing.image_inputs import RegionOptions
from zsl_runtime.preprocessing.images import ChannelOrder, ImagePreprocessor
from zsl_runtime.preprocessing.monitor_rows import MonitorPreprocessor
from zsl_runtime.readers.arrays import coerce_names
from zsl_runtime.readers.boxes import parse_grids
from zsl_runtime.readers.class_descriptions import read_classes
from zsl_runtime.readers.datasets import Samples
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.sample_ref import compute_fingerprints
from zsl_runtime.results import CalibrationReport, Prediction, Predictions
from zsl_runtime.utils.concurrency import ForkSafeLock, count_usable_cores, map_ordered
from zsl_runtime.utils.files import PathLike
from zsl_runtime.utils.names import coerce_name
from zsl_runtime.utils.progress import track_progress

log = logging.getLogger(__name__)


class Predictor:
    """Labels samples with a bundle. Threads may share one predictor.

    A sample is an image (a path, bytes, a PIL image or an array) or a row (numbers in the order
    of training, or a dict or pandas row by column name). One that cannot be read gets the status
    "error"; it raises nothing. Classes may change while other threads predict: each call uses
    the class list as it was when the call began.

    Args:
        model: The path of a `.zsl` file.
        device: "auto" selects CUDA if it works and supports the bundle; `self.device` is the
            selected device.
        threads: By default, as many as CPU affinity and the cgroup CPU quota allow.
        reject_rate: The fraction of listed classes' samples that may be rejected as unknown;
            0 disables rejection.
        gamma: Overrides the gate's threshold. Higher favours unseen classes.
        min_confidence: A sample with a lower confidence is unknown. It overrides the threshold
            that `calibrate` stored; 0 disables that.
        text_encoder: Encodes the names and texts of new classes, in place of the bundle's text
            encoder, which it may lack: the result of `zsl_train.load_text_encoder`.
        batch_size: The most samples in a batch. On a GPU, the default suits its free memory.
        decoder: "nvimgcodec" decodes JPEG files on the GPU.
        cuda_graphs: Replay a captured graph on the GPU, with every batch padded to one size.
        channel_order: That of arrays: "bgr" for OpenCV's. Files and PIL images are unaffected.
    """

    def __init__(
        self,
        model: PathLike | Bundle,
        device: Device = "auto",
        *,
        threads: int | None = None,
        reject_rate: float | None = None,
        gamma: float | None = None,
        min_confidence: float | None = None,
        text_encoder: TextEncoderLoader | None = None,
        batch_size: int | None = None,
        decoder: DecoderName = "pillow",
        cuda_graphs: bool = False,
        channel_order: ChannelOrder = "rgb",
    ) -> None:
        if channel_order not in get_args(ChannelOrder):
            raise InputError(f"channel_order must be 'rgb' or 'bgr', not {channel_order!r}.")
        if threads is not None and threads < 1:
            raise InputError(f"threads must be at least 1, not {threads}.")
        if text_encoder is not None and not callable(text_encoder):
            raise InputError(
                f"text_encoder must come from zsl_train.load_text_encoder, not be {text_encoder!r}."
            )
        bundle = model if isinstance(model, Bundle) else Bundle.load(model)
        calibration = override_calibration(
            bundle.manifest.calibration, gamma, reject_rate, min_confidence
        )
        self._bundle = bundle.replace_manifest(calibration=calibration)
        self.threads = threads or count_usable_cores()
        backend_options = BackendOptions(device, self.threads, batch_size, decoder, cuda_graphs)
        self.pipeline = add_monitor(Pipeline.load(self._bundle, backend_options))
        self.device = self.pipeline.device
        self.preprocessor = create_preprocessor(bundle.manifest.input, bundle.files["embed.onnx"])
        if isinstance(self.preprocessor, ImagePreprocessor):
            self.preprocessor = dataclasses.replace(self.preprocessor, channel_order=channel_order)
        self._text_encoder = text_encoder
        self._stream_pool = StreamPool()
        self._edit_lock = ForkSafeLock()

    @property
    def classes(self) -> list[str]:
        """The current class names, in order."""
        return list(self.pipeline.bank.names)

    @property
    def bundle(self) -> Bundle:
        """The bundle with the current classes."""
        pipeline = self.pipeline  # read once, as another thread may replace it
        return dataclasses.replace(self._bundle, manifest=pipeline.manifest, bank=pipeline.bank)

    def info(self) -> dict[str, Any]:
        """Return the summary that `zsl info` prints."""
        return summarize_bundle(self.bundle)

    def save(self, path: PathLike, *, drop_text_encoder: bool = False) -> None:
        """Write the bundle atomically, with the current classes, γ and thresholds.

        `drop_text_encoder` omits the pretrained text encoder, which prediction does not need.
        """
        bundle = self.bundle
        (bundle.remove_text_encoder() if drop_text_encoder else bundle).save(path)

    def predict(
        self,
        sample: object,
        *,
        mode: Mode = "gzsl",
        top_k: int = 1,
        explain: bool = False,
        only: str | Iterable[str] | None = None,
    ) -> Prediction:
        """Label one sample with the lowest latency.

        Args:
            sample: An image or a row.
            mode: Choose among all classes ("gzsl"), unseen ones ("zsl") or seen ones ("seen").
            top_k: Above 1, fills `top` with that many classes.
            explain: Fills `explanation`.
            only: Choose among these classes, as if the others were removed.
        """
        if (monitor := self.pipeline.manifest.input.monitor) and monitor.window > 1:
            raise InputError(
                f"This model reads a window of {monitor.window} rows, and `predict` has one. Use "
                "`open_stream().predict(row)`, or `predict_batch` for consecutive rows."
            )
        options = PredictionOptions.create(mode, top_k, explain, only)
        if isinstance(self.preprocessor, MonitorPreprocessor):
            return self._stream_pool.predict(self.pipeline, self.preprocessor, options, sample)
        (batch,) = self.preprocessor.batch_samples([sample], 1)
        (prediction,) = self.pipeline.predict(batch, options, low_latency=True)
        return prediction

    def get_image_preprocessor(self, purpose: str) -> ImagePreprocessor:
        """Return the preprocessor, or raise an InputError about `purpose` if it is for rows."""
        if not isinstance(self.preprocessor, ImagePreprocessor):
            raise InputError(f"{purpose} needs a model of images, and this one takes rows.")
        return self.preprocessor

    def predict_regions(
        self,
        image: object,
        boxes: Iterable[Sequence[float]],
        *,
        mode: Mode = "gzsl",
        top_k: int = 1,
        explain: bool = False,
        only: str | Iterable[str] | None = None,
    ) -> list[Prediction]:
        """Label regions of one image, which is decoded once. Each result is a `RegionPrediction`.

        Each of `boxes` is (x_min, y_min, x_max, y_max), in pixels of the upright image. An invalid
        one gets the status "error". The other arguments are those of `predict`.
        """
        preprocessor = self.get_image_preprocessor("predict_regions")
        options = PredictionOptions.create(mode, top_k, explain, only)
        predict = partial(self.pipeline.predict, options=options, low_latency=True)
        batches = preprocessor.batch_regions(image, boxes)
        return list(chain.from_iterable(map(predict, batches)))

    def predict_video(
        self,
        source: PathLike,
        *,
        every: int = 1,
        smooth: int = 1,
        tiles: str | None = None,
        mode: Mode = "gzsl",
        top_k: int = 1,
        explain: bool = False,
        only: str | Iterable[str] | None = None,
    ) -> Iterator[Prediction]:
        """Lazily label the frames of a video. Each result is a `RegionPrediction`.

        Args:
            source: A clip, `camera:N` or a URL. A live source drops frames rather than fall behind.
            every: Label one frame in this many.
            smooth: Average the probabilities of this many labelled frames.
            tiles: Label each tile of a grid, such as "3x3", instead of the whole frame.
            mode: See `predict`.
            top_k: See `predict`.
            explain: See `predict`.
            only: See `predict`.

        Raises:
            InputError: `source` cannot be opened. Later damage gives a result with an error.
        """
        results = predict_video(
            self.pipeline,
            self.get_image_preprocessor("predict_video"),
            source,
            RegionOptions(grids=parse_grids(tiles) if tiles else (), every=every),
            Smoother(smooth, PredictionOptions.create(mode, top_k, explain, only)),
            self.threads,
        )
        return (prediction for predictions in results for prediction in predictions)

    def open_stream(
        self,
        *,
        smooth: int = 1,
        mode: Mode = "gzsl",
        top_k: int = 1,
        explain: bool = False,
        only: str | Iterable[str] | None = None,
    ) -> Stream:
        """Return a stream, whose `predict` labels consecutive samples.

        It owns a monitor's window, or averages the probabilities of the last `smooth` frames.
        """
        options = PredictionOptions.create(mode, top_k, explain, only)
        return open_stream(lambda: self.pipeline, self.preprocessor, options, smooth)

    def predict_many(
        self,
        samples: Iterable[object],
        *,
        mode: Mode = "gzsl",
        top_k: int = 1,
        explain: bool = False,
        only: str | Iterable[str] | None = None,
    ) -> Iterator[Prediction]:
        """Label any number of samples on all cores: lazily, in order and in bounded memory."""
        batches = self.batch_samples(samples)
        return chain.from_iterable(
            self.predict_batches(batches, PredictionOptions.create(mode, top_k, explain, only))
        )

    def predict_batch(
        self,
        samples: Iterable[object],
        *,
        mode: Mode = "gzsl",
        top_k: int = 1,
        explain: bool = False,
        only: str | Iterable[str] | None = None,
    ) -> Predictions:
        """Label samples and return arrays: the fastest way for a matrix or frame of rows."""
        batches = self.batch_samples(samples)
        parts = list(
            self.predict_batches(batches, PredictionOptions.create(mode, top_k, explain, only))
        )
        if not parts:
            return Predictions.concatenate(self.classes, parts)
        return type(parts[0]).concatenate(parts[0].classes, parts)

    def batch_samples(self, samples: Iterable[object]) -> Iterator[Batch]:
        """Lazily group `samples` into batches of the pipeline's batch size."""
        return self.preprocessor.batch_samples(samples, self.pipeline.batch_size)

    def _batch_labeled_samples(
        self, samples: Iterable[object] | Samples, labels: Sequence[str]
    ) -> Iterator[Batch]:
        return self.preprocessor.batch_labeled_samples(samples, labels, self.pipeline.batch_size)

    def batch_files(
        self, paths: Sequence[PathLike], options: ReadOptions = DEFAULT_READ_OPTIONS
    ) -> Iterator[Batch]:
        """Lazily read the samples in `paths`, in batches of the pipeline's batch size."""
        return self.preprocessor.batch_files(paths, self.pipeline.batch_size, options)

    def predict_batches(
        self, batches: Iterable[Batch], options: PredictionOptions
    ) -> Iterator[Predictions]:
        """Predict `batches` lazily and in order, on `self.threads` threads."""
        return self.pipeline.predict_batches(batches, options, self.threads)

    def embed(self, batches: Iterable[Batch], *, strict: bool) -> EmbeddedBatch:
        """Return the embeddings of all readable samples.

        Args:
            batches: The samples to embed.
            strict: Raise InputError for an unreadable sample. Otherwise it is skipped, and its
                message is in the result's `errors`, under its index among all the samples.
        """
        embeddings = []
        signals = []
        errors: dict[int, str] = {}
        sample_count = 0
        embedded_batches = self.pipeline.map_batches(self.pipeline.embed, batches, self.threads)
        for embedded in track_progress(embedded_batches, "Embedding"):
            for batch_index, message in sorted(embedded.errors.items()):
                index = sample_count + batch_index
                if strict:
                    raise InputError(f"The sample at index {index}: {message}")
                log.warning("Skipped the sample at index %d: %s", index, message)
                errors[index] = message
            sample_count += len(embedded.embeddings)
            error_indices = list(embedded.errors)
            embeddings.append(np.delete(embedded.embeddings, error_indices, axis=0))
            signals.append(np.delete(embedded.signals, error_indices, axis=0))
        if not sum(map(len, embeddings)):
            raise InputError("There is no sample that can be read.")
        return EmbeddedBatch(np.concatenate(embeddings), np.concatenate(signals), errors)

    def _edit_classes(
        self, edit: Callable[[Pipeline], Pipeline], fingerprints: Sequence[int] = ()
    ) -> None:
        """Replace the pipeline with the result of `edit`. If that raises, nothing changes."""
        with self._edit_lock:
            editing.check_editable(self.pipeline.manifest)
            self._replace_pipeline(edit(self.pipeline), fingerprints)
        if min_confidence := self.pipeline.manifest.calibration.min_confidence:
            log.warning(
                "The minimum confidence of %.3f stays, but its precision may differ with the "
                "changed classes. Run `zsl calibrate --precision` to choose it again.",
                min_confidence,
            )

    def _replace_pipeline(self, pipeline: Pipeline, fingerprints: Sequence[int]) -> None:
        """Use `pipeline`. `evaluate` afterwards skips the samples that have `fingerprints`."""
        self.pipeline = pipeline
        if fingerprints:
            merged = np.union1d(self._bundle.fingerprints, np.array(fingerprints, np.uint64))
            self._bundle = dataclasses.replace(self._bundle, fingerprints=merged)

    def add_class(
        self,
        name: str,
        *descriptions: object,
        examples: Iterable[object] | None = None,
        replace: bool = False,
    ) -> None:
        """Add an unseen class from its description, from examples, or from both.

        Args:
            name: The class's name, which is also its description if the model was trained on names.
            *descriptions: One for each type that the model was trained with, in that order: a
                dict of attributes, a vector or a text. Texts that repeat are given once.
            examples: Samples of the class, which may be a seen one. They accumulate with its
                earlier examples, and a repeated one counts once.
            replace: Allow a new description for a class that exists, and undo its adaptation.
        """
        name = coerce_name(name)
        embedded = None
        fingerprints: list[int] = []
        if examples is not None:
            embedded, fingerprints = self._embed_examples(examples, [name])

        def edit(pipeline: Pipeline) -> Pipeline:
            if descriptions or embedded is None:
                raw_descriptions = [
                    editing.wrap_description(name, value) for value in descriptions or [None]
                ]
                bank = editing.add_described_classes(
                    pipeline,
                    [name],
                    editing.match_sources(pipeline.manifest, raw_descriptions),
                    overwrite=replace,
                    reset_unchanged=replace,
                    text_encoder=self._text_encoder,
                )
                pipeline = pipeline.replace_bank(bank)
            if embedded is None:
                return pipeline
            return editing.add_examples(pipeline, [name] * len(embedded.embeddings), embedded)

        self._edit_classes(edit, fingerprints)

    def add_classes(
        self,
        *paths: PathLike,
        replace: bool = False,
        encoding: str = "utf-8",
        sheet: str | None = None,
    ) -> None:
        """Add the classes that `paths` describe, in any format that training accepts."""
        options = ReadOptions(encoding, sheet)
        raw_descriptions = read_classes(paths, options, self.pipeline.manifest.sources)
        names = raw_descriptions[0].names
        values = editing.match_sources(self.pipeline.manifest, raw_descriptions)
        self._edit_classes(
            lambda pipeline: pipeline.replace_bank(
                editing.add_described_classes(
                    pipeline, names, values, overwrite=replace, text_encoder=self._text_encoder
                )
            )
        )

    def _embed_examples(
        self, samples: Iterable[object] | Samples, labels: Sequence[str]
    ) -> tuple[editing.Examples, list[int]]:
        """Embed `samples`, which must all be readable, and return their content's fingerprints."""
        batches = list(self._batch_labeled_samples(samples, labels))
        embeddings, signals, _ = self.embed(batches, strict=True)
        fingerprints = compute_fingerprints(
            sample for batch in batches for sample in self.pipeline.list_samples(batch)
        )
        decoded_fingerprints = [
            fingerprint
            for decoded in map_ordered(self.preprocessor.decode, batches, self.threads)
            for fingerprint in compute_fingerprints(decoded.values).tolist()
        ]
        return editing.Examples(embeddings, signals, decoded_fingerprints), fingerprints.tolist()

    def add_examples(self, samples: Iterable[object] | Samples, labels: Sequence[str]) -> None:
        """Add labelled examples to any classes. An unlisted label becomes a new class."""
        names = coerce_names(labels)
        examples, fingerprints = self._embed_examples(samples, names)
        example_count = len(examples.embeddings)
        if example_count != len(names):
            raise InputError(f"There are {example_count} examples but {len(names)} labels.")
        self._edit_classes(
            lambda pipeline: editing.add_examples(pipeline, names, examples), fingerprints
        )

    def remove_classes(self, *names: str | Iterable[str]) -> None:
        """Remove seen or unseen classes, given as names or lists of names. One must remain."""
        flat_names = flatten_names(names)
        self._edit_classes(
            lambda pipeline: pipeline.replace_bank(
                editing.remove_classes(pipeline.bank, flat_names)
            )
        )

    def adapt(self, samples: Iterable[object]) -> list[str]:
        """Fit the unseen classes to unlabelled field data, and return those that changed."""
        return self.adapt_to(self.embed(self.batch_samples(samples), strict=False))

    def adapt_to(
        self,
        pool: EmbeddedBatch,
        method: Callable[[Pipeline, EmbeddedBatch], ClassBank] = adapt_classes,
    ) -> list[str]:
        """Fit the unseen classes to `pool` with `method`, and return those that changed."""
        initial_pipeline = self.pipeline
        initial_pipeline.get_rule("zsl")  # raises if there is no unseen class
        if isinstance(initial_pipeline, MonitorPipeline):
            pool = initial_pipeline.select_alarms(pool)
        self._edit_classes(lambda pipeline: adapt_pipeline(pipeline, pool, method))
        initial_ids = set(map(id, initial_pipeline.bank.classes))
        entries = self.pipeline.bank.classes
        return [entry.info.name for entry in entries if id(entry) not in initial_ids]

    def calibrate(
        self,
        samples: Iterable[object] | Samples,
        labels: Sequence[str],
        *,
        precision: float | None = None,
        false_alarm_rate: float | None = None,
    ) -> CalibrationReport:
        """Refit γ, confidence and the thresholds to labelled field samples.

        Training samples, earlier examples, repeats and unreadable samples are skipped.

        Args:
            samples: Images or rows, drawn as they occur in the field.
            labels: Each sample's class. One that is not listed marks a sample to reject.
            precision: The fraction of the answers other than "unknown" that must be correct.
                It sets `min_confidence`.
            false_alarm_rate: The fraction of listed classes' samples that may be rejected for
                their novelty. It sets `reject_rate`. With a detector, it is the fraction of normal
                rows that may raise an alarm.

        Raises:
            InputError: No sample is usable, or they do not show that `precision` is reachable.
                The predictor is then unchanged.
        """
        targets = CalibrationTargets(precision, false_alarm_rate)
        names = coerce_names(labels)
        with self._edit_lock:
            field_samples = score_field_samples(
                self.pipeline,
                self._batch_labeled_samples(samples, names),
                names,
                self._bundle.fingerprints,
                self.threads,
            )
            refit = recalibrate_monitor if self.pipeline.manifest.input.monitor else recalibrate
            pipeline, report = refit(self.pipeline, field_samples, targets)
            if pipeline.manifest.input.monitor:  # it holds the detector's limits
                self.preprocessor = create_preprocessor(pipeline.manifest.input)
            self._replace_pipeline(pipeline, field_samples.fingerprints)
        return report


def override_calibration(
    calibration: Calibration,
    gamma: float | None,
    reject_rate: float | None,
    min_confidence: float | None,
) -> Calibration:
    """Return `calibration` with the values that are not None, or raise InputError."""
    if reject_rate is not None:
        if not 0 <= reject_rate <= MAX_REJECT_RATE:
            raise InputError(
                f"The rejection rate must be a fraction from 0 to {MAX_REJECT_RATE}, "
                f"not {reject_rate}."
            )
        calibration = msgspec.structs.replace(calibration, reject_rate=float(reject_rate))
    if gamma is not None:
        if not np.isfinite(gamma):
            raise InputError(f"gamma must be a finite number, not {gamma}.")
        calibration = msgspec.structs.replace(calibration, gamma=float(gamma))
    if min_confidence is not None:
        if not 0 <= min_confidence <= 1:
            raise InputError(
                f"The minimum confidence must be a fraction from 0 to 1, not {min_confidence}."
            )
        threshold = float(min_confidence) or msgspec.UNSET
        calibration = msgspec.structs.replace(calibration, min_confidence=threshold)
    return calibration
