"""Features of test images from the feature cache, which survives changes of classes and γ."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from zsl_runtime.backends.encoders import IdentityEncoder
from zsl_runtime.errors import InputError
from zsl_runtime.inference.pipeline import Pipeline
from zsl_runtime.predictor import Predictor
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.preprocessing.feature_cache import EncodedSample, get_cached_features
from zsl_runtime.preprocessing.rows import RowPreprocessor
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_runtime.utils.concurrency import map_ordered


def is_cacheable(pipeline: Pipeline, refs: Sequence[SampleRef]) -> bool:
    """Return whether features depend only on each file and on the encoder's graph.

    A cascade's also depend on the classes, and an accelerator's on its kernels and its decoder.
    The fingerprint of an image in memory omits its shape and its palette.
    """
    spec = pipeline.manifest.input
    are_files = all(isinstance(ref.source, str | Path) for ref in refs)
    return spec.has_encoder and not spec.cascade and pipeline.device == "cpu" and are_files


def batch_cached_features(
    predictor: Predictor, pipeline: Pipeline, refs: Sequence[SampleRef], fingerprints: np.ndarray
) -> tuple[Pipeline, Iterator[Batch]]:
    """Return `pipeline` without its image stages, and its batches of the features of `refs`."""

    def encode_batch(batch: Batch) -> list[np.ndarray | InputError]:
        pixels, errors = pipeline.decoder.decode(batch)
        features = pipeline.encoder.encode(pixels).refine_all()
        return [
            InputError(errors[index]) if index in errors else row
            for index, row in enumerate(features)
        ]

    def encode_missing(indices: list[int]) -> Iterator[EncodedSample]:
        batches = predictor.batch_samples([refs[index] for index in indices])
        results = map_ordered(encode_batch, batches, predictor.threads)
        return zip(indices, (row for rows in results for row in rows), strict=True)

    features, errors = get_cached_features(
        hashlib.sha256(predictor.bundle.files["encoder.onnx"]).hexdigest(),
        predictor.preprocessor,
        fingerprints,
        encode_missing,
        "Encoding images",
    )
    preprocessor = RowPreprocessor(features.shape[1])
    head_pipeline = replace(pipeline, decoder=preprocessor, encoder=IdentityEncoder())
    return head_pipeline, _batch_features(features, errors, head_pipeline.batch_size)


def _batch_features(
    features: np.ndarray, errors: dict[int, str], batch_size: int
) -> Iterator[Batch]:
    for start in range(0, len(features), batch_size):
        indices = range(len(features))[start : start + batch_size]
        batch_errors = {index - start: errors[index] for index in indices if index in errors}
        yield Batch(indices, features[start : start + batch_size], batch_errors)
