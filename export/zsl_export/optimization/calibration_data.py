"""A run's training images, located again at export, and their features."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from zsl_export.optimization.unlabelled import load_unlabelled_images
from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.feature_cache import EncodedSample, get_cached_features
from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_runtime.readers.sample_ref import SampleRef, compute_fingerprints, list_frames
from zsl_runtime.utils.concurrency import count_usable_cores, iter_chunks, map_ordered
from zsl_runtime.utils.files import PathLike
from zsl_train.data.dataset import TrainingDataset
from zsl_train.encoders.extraction import encode_images, load_pixel_batches
from zsl_train.encoders.fusion import AnyImageEncoder
from zsl_train.run import Run


class TrainingImages:
    """The images of an image run. They are matched by content, so they may have been renamed.

    Args:
        run: A run that has an encoder.
        samples: The images' present location, or None if they have not moved.
        device: Where PyTorch works.
        unlabelled: A directory or table of other images, from the field.

    Attributes:
        distillation_images: The half of those images that candidates are distilled on, if any.
        check_images: The other half, for the accuracy check.
    """

    def __init__(
        self,
        run: Run,
        samples: PathLike | None,
        device: torch.device,
        unlabelled: PathLike | None = None,
    ) -> None:
        assert run.encoder is not None
        self.run = run
        self.artifact = run.encoder
        self.device = device
        self._intensity_range = run.manifest.input.intensity_range or None
        self._paths = [Path(path) for path in run.record.paths]
        self._boxes = run.record.boxes or [None] * len(self._paths)
        if samples is not None:
            moved = read_samples(samples, "train")
            new_paths = dict(zip(moved.compute_fingerprints().tolist(), moved.paths, strict=False))
            self._paths = list(map(new_paths.get, run.fingerprints.tolist(), self._paths))
        self.pretrained_encoder = self.artifact.load_pretrained().to(device)
        self.pretrained_encoder.intensity_range = self._intensity_range
        self.distillation_images = self.check_images = None
        if unlabelled is not None:
            encoder = self.load_encoder() if self.artifact.weights else self.pretrained_encoder
            images = load_unlabelled_images(unlabelled, run, encoder)
            indices = np.arange(len(images.refs))
            self.check_images, self.distillation_images = map(
                images.take, np.array_split(indices, 2)
            )

    def _get_samples(self, indices: np.ndarray) -> Samples:
        """Return some training samples, or raise InputError if one has changed."""
        classes = self.run.manifest.classes
        labels = [classes[label].name for label in self.run.labels[indices]]
        paths = [self._paths[index] for index in indices]
        regions = dict.fromkeys((self._paths[index], self._boxes[index]) for index in indices)
        frames = [ref._replace(box=box) for path, box in regions for ref in list_frames(path)]
        frames_by_fingerprint = dict(
            zip(compute_fingerprints(frames).tolist(), frames, strict=True)
        )
        refs = []
        for path, fingerprint in zip(paths, self.run.fingerprints[indices].tolist(), strict=True):
            if fingerprint not in frames_by_fingerprint:
                raise InputError(
                    f"The training image {path} is missing or has changed. If the images have "
                    "moved, say where with --samples."
                )
            refs.append(frames_by_fingerprint[fingerprint])
        return Samples("image", labels, refs)

    @cached_property
    def dataset(self) -> TrainingDataset:
        """The run's dataset, with the pretrained encoder's features."""
        run = self.run
        samples = self._get_samples(np.arange(len(run.labels)))
        features, _ = encode_images(self.pretrained_encoder, samples.refs, run.fingerprints)
        return TrainingDataset(
            samples=samples,
            fingerprints=run.fingerprints,
            labels=run.labels,
            features=torch.from_numpy(features).to(self.device),
            names=[info.name for info in run.manifest.classes],
            sources=run.manifest.sources,
            descriptions=run.descriptions.to(self.device),
            encoder=self.pretrained_encoder,
        )

    def select_evenly(self, count: int) -> list[SampleRef]:
        """Return at most `count` evenly spaced training images; synthetic ones if it has none."""
        total = len(self._paths)
        if not total:
            return _create_synthetic_images(count)
        return self._get_samples(np.linspace(0, total - 1, min(count, total)).astype(int)).refs

    def load_calibration_pixels(self, image_size: int) -> Tensor:
        """Return pixels to measure activation ranges on. Larger images are fewer."""
        count = int(np.clip(24 * (224 / image_size) ** 2, 4, 96))
        refs = self.select_evenly(count)
        return next(load_pixel_batches(refs, self.get_preprocessor(image_size), count))

    def get_preprocessor(self, image_size: int) -> ImagePreprocessor:
        """Return the run's preprocessor for `image_size`."""
        return ImagePreprocessor(image_size, self._intensity_range)

    def load_encoder(
        self, image_size: int | None = None, fold_index: int | None = None
    ) -> AnyImageEncoder:
        """Return `EncoderArtifact.load` on this device."""
        encoder = self.artifact.load(image_size, fold_index)
        encoder.intensity_range = self._intensity_range
        return encoder.to(self.device)

    def encode_with_graph(
        self,
        graph: bytes,
        encode_fn: Callable[[np.ndarray], np.ndarray],
        indices: np.ndarray,
        *,
        image_size: int,
        batch_size: int,
        label: str,
    ) -> Tensor:
        """Return a row of features for every training image; zeros for those not in `indices`.

        A row for each of `check_images` follows.

        Args:
            graph: The encoder's graph, which keys the feature cache.
            encode_fn: Maps pixels to features with that graph.
            indices: The images to encode.
            image_size: The side of the pixels that `encode_fn` takes.
            batch_size: The images of one call of `encode_fn`.
            label: Names the candidate in the progress bar.
        """
        refs, fingerprints = list(self.dataset.samples.refs), self.run.fingerprints
        if self.check_images:
            indices = np.concatenate([indices, len(refs) + np.arange(len(self.check_images.refs))])
            refs += self.check_images.refs
            fingerprints = np.concatenate([fingerprints, self.check_images.fingerprints])
        preprocessor = self.get_preprocessor(image_size)

        def encode_batch(batch: list[int]) -> Iterator[EncodedSample]:
            pixels = np.stack([preprocessor.load_pixels(refs[index]) for index in indices[batch]])
            return zip(batch, encode_fn(pixels), strict=True)

        def encode_missing(missing: list[int]) -> Iterator[EncodedSample]:
            batches = iter_chunks(missing, batch_size)
            for encoded in map_ordered(encode_batch, batches, count_usable_cores()):
                yield from encoded

        rows, _ = get_cached_features(
            hashlib.sha256(graph).hexdigest(),
            preprocessor,
            fingerprints[indices],
            encode_missing,
            f"Trying {label}",
        )
        features = np.zeros((len(refs), rows.shape[1]), np.float32)
        features[indices] = np.nan_to_num(rows)
        return torch.from_numpy(features).to(self.device)


def _create_synthetic_images(count: int) -> list[SampleRef]:
    """Return random images of 1 to 128 px, which resizing turns into flat to fine textures."""
    random = np.random.default_rng(0)
    sizes = [2 ** (index % 8) for index in range(count)]
    return [SampleRef(random.integers(256, size=(size, size, 3), dtype=np.uint8)) for size in sizes]
