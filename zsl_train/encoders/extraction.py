"""Extraction of image features with a frozen encoder."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.feature_cache import EncodedSample, get_cached_features
from zsl_runtime.preprocessing.images import ImagePreprocessor, chunk_by_frame
from zsl_runtime.preprocessing.intensity import IntensityRange
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_runtime.utils.concurrency import count_usable_cores, iter_chunks, map_ordered
from zsl_runtime.utils.files import PathLike, atomic_output
from zsl_train.devices import select_device
from zsl_train.encoders.fusion import (
    AnyImageEncoder,
    FusedEncoder,
    fuse_features,
    load_image_encoder,
)
from zsl_train.encoders.image import DEFAULT_ENCODER
from zsl_train.encoders.inference import BatchEncoder, disable_intra_op_threads

log = logging.getLogger(__name__)

_DECODE_CHUNK_SIZE = 8


def extract_features(
    samples: Samples,
    *,
    encoder: str | None = None,
    image_size: int | None = None,
    parts: int = 0,
    device: str = "auto",
    intensity_range: IntensityRange | None = None,
) -> Samples:
    """Return the readable `samples`, with `features` computed if they are images.

    `intensity_range` is not learned here, so that the features of separate calls are comparable.
    """
    if samples.kind != "image":
        return samples
    image_encoder = load_image_encoder(encoder or DEFAULT_ENCODER, image_size, parts)
    image_encoder.intensity_range = intensity_range
    image_encoder.to(select_device(device))
    features, errors = encode_images(image_encoder, samples.refs, samples.compute_fingerprints())
    for message in errors.values():
        log.warning("Skipped: %s", message)
    readable_indices = np.setdiff1d(np.arange(len(samples)), list(errors))
    return replace(samples.take(readable_indices), features=features[readable_indices])


def write_features(
    samples: PathLike,
    out: PathLike,
    *,
    encoder: str | None = None,
    image_size: int | None = None,
    parts: int = 0,
    device: str = "auto",
    options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> tuple[int, int]:
    """Write the features of `samples` to an `.npz` file that `train` and `evaluate` can read.

    Returns:
        The numbers of written and of skipped samples.
    """
    all_samples = read_samples(samples, need_labels=False, options=options)
    encoded = extract_features(
        all_samples, encoder=encoder, image_size=image_size, parts=parts, device=device
    )
    paths = list(map(str, encoded.paths))
    has_regions = any(ref.box for ref in encoded.refs)
    columns = {
        "labels": encoded.labels,
        "split": encoded.splits,
        "group": encoded.groups or (paths if has_regions else []),
        "paths": paths,
    }
    arrays: dict[str, Any] = {
        name: np.array(values) for name, values in columns.items() if any(values)
    }
    with atomic_output(out) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, features=encoded.features, **arrays)
    return len(encoded), len(all_samples) - len(encoded)


def decode_images(
    refs: Iterable[SampleRef], preprocessor: ImagePreprocessor
) -> Iterator[np.ndarray | InputError]:
    """Yield each image's pixels or its error, in order. Threads decode ahead of the consumer."""
    chunks = chunk_by_frame(refs, _DECODE_CHUNK_SIZE, lambda ref: ref)
    for images in map_ordered(preprocessor.load_images, chunks, count_usable_cores()):
        yield from images


def load_pixel_batches(
    refs: Iterable[SampleRef], preprocessor: ImagePreprocessor, batch_size: int
) -> Iterator[torch.Tensor]:
    """Yield uint8 batches, (images, size, size, 3). An unreadable image raises InputError."""
    for images in iter_chunks(decode_images(refs, preprocessor), batch_size):
        for image in images:
            if isinstance(image, InputError):
                raise image
        yield torch.from_numpy(np.array(images))


def encode_images(
    encoder: AnyImageEncoder, refs: Sequence[SampleRef], fingerprints: np.ndarray
) -> tuple[np.ndarray, dict[int, str]]:
    """Return the features and errors of `refs` as `get_cached_features` does, using its cache.

    Each member of a fused encoder has its own cache, which it shares with runs that use it alone.
    """
    if not isinstance(encoder, FusedEncoder):
        return _encode_branch(encoder, encoder, encoder.compute_key(), refs, fingerprints)
    results = [
        _encode_branch(encoder, branch, member.compute_key(), refs, fingerprints)
        for member, branch in zip(encoder.members, encoder.branches, strict=True)
    ]
    features = fuse_features([torch.from_numpy(features) for features, _ in results])
    errors = {index: message for _, errors in results for index, message in errors.items()}
    return features.numpy(), errors


def _encode_branch(
    encoder: AnyImageEncoder,
    branch: torch.nn.Module,
    key: str,
    refs: Sequence[SampleRef],
    fingerprints: np.ndarray,
) -> tuple[np.ndarray, dict[int, str]]:
    """Return the output of `branch`, which is `encoder` or a part of it, cached under `key`."""
    batch_encoder = BatchEncoder(branch, encoder.device, encoder.spec.image_size)

    def encode_batch(batch: list[tuple[int, np.ndarray | InputError]]) -> list[EncodedSample]:
        readable = {index: image for index, image in batch if not isinstance(image, InputError)}
        features = batch_encoder(list(readable.values())) if readable else ()
        return list((dict(batch) | dict(zip(readable, features, strict=True))).items())

    def encode_missing(indices: list[int]) -> Iterator[EncodedSample]:
        # The regions of a photo share a decode only if they are adjacent.
        if any(ref.box for ref in refs):
            indices = sorted(indices, key=lambda index: str(refs[index].source))
        images = decode_images((refs[index] for index in indices), encoder.preprocessor)
        batches = iter_chunks(zip(indices, images, strict=True), batch_encoder.batch_size)
        for samples in map_ordered(encode_batch, batches, batch_encoder.worker_count):
            yield from samples

    if batch_encoder.uses_fp16:
        key += " fp16"
    # A batch on each core scales better than an operator on all cores.
    with disable_intra_op_threads():
        return get_cached_features(
            key, encoder.preprocessor, fingerprints, encode_missing, "Encoding images"
        )
