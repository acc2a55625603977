"""Prediction of one video: a clip on all cores, or a live source's newest frame."""

from collections.abc import Iterator
from contextlib import closing

from zsl_runtime.inference.pipeline import Pipeline, PredictionOptions
from zsl_runtime.inference.smoothing import Smoother
from zsl_runtime.preprocessing.image_inputs import FrameSampler, RegionOptions
from zsl_runtime.preprocessing.images import MAX_REGIONS_PER_DECODE, ImagePreprocessor, batch_images
from zsl_runtime.readers.video import VideoReader, drop_late_frames
from zsl_runtime.results import Predictions
from zsl_runtime.utils.files import PathLike


def predict_video(
    pipeline: Pipeline,
    preprocessor: ImagePreprocessor,
    source: PathLike,
    region_options: RegionOptions,
    smoother: Smoother,
    threads: int,
) -> Iterator[Predictions]:
    """Open `source` or raise InputError, and return its results lazily."""
    options = smoother.input_options
    pipeline.get_rule(options.mode, options.only)  # raises before a camera is opened
    reader = VideoReader(source, threads)
    sampler = FrameSampler(reader, region_options, preprocessor.load_images)
    if reader.is_live:
        results = _predict_live(pipeline, sampler, options)
    else:
        batches = batch_images(sampler.iter_samples(threads), pipeline.batch_size)
        results = pipeline.predict_batches(batches, options, threads)
    return smoother.smooth_all(results, pipeline)


def _predict_live(
    pipeline: Pipeline, sampler: FrameSampler, options: PredictionOptions
) -> Iterator[Predictions]:
    with closing(drop_late_frames(sampler.read_frames())) as frames:
        for frame in frames:
            for batch in batch_images(sampler.load_frame(frame), MAX_REGIONS_PER_DECODE):
                yield pipeline.predict(batch, options, low_latency=True)
