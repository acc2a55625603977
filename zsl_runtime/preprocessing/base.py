"""The interface that each input modality implements."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.readers.datasets import Samples
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.utils.files import PathLike


class Batch(NamedTuple):
    """Samples that are ready to decode.

    Attributes:
        names: The `input` field of each sample's record.
        values: A list of `SampleRef` for images; a float32 matrix for rows.
        errors: The message for each index whose sample is already known to be unreadable.
    """

    names: Sequence[Any]
    values: Any
    errors: dict[int, str]

    def take_range(self, start: int, stop: int) -> "Batch":
        """Return the samples whose indices are in `range(start, stop)`."""
        errors = {
            index - start: error for index, error in self.errors.items() if start <= index < stop
        }
        return Batch(self.names[start:stop], self.values[start:stop], errors)

    def drop_first(self, count: int) -> "Batch":
        """Return this batch without its first `count` samples."""
        return self.take_range(count, len(self.names))


class DecodedBatch(NamedTuple):
    """An encoder's input. The samples whose indices are in `errors` are all zeros."""

    values: np.ndarray
    errors: dict[int, str]


class Preprocessor(ABC):
    """Reads and decodes the samples of one modality, for training and prediction alike.

    A subclass is a frozen dataclass whose fields are all that its output depends on.
    """

    @property
    def cache_key(self) -> str:
        """A string that differs between preprocessors with different outputs."""
        return repr(self)

    @abstractmethod
    def batch_files(
        self,
        paths: Sequence[PathLike],
        batch_size: int,
        options: ReadOptions = DEFAULT_READ_OPTIONS,
    ) -> Iterator[Batch]:
        """Lazily read the samples in `paths`, in batches of about `batch_size`."""

    def batch_samples(self, samples: Iterable[Any], batch_size: int) -> Iterator[Batch]:
        """Lazily batch an iterable, a matrix or a pandas frame. Names count from 0."""
        if isinstance(samples, str | os.PathLike | bytes | Mapping):
            raise InputError("Give a list of samples here; `predict` takes a single one.")
        if not (isinstance(samples, Sequence) or hasattr(samples, "shape")):
            samples = map(self._copy_sample, samples)
        return self._batch_iterable(samples, batch_size)

    def batch_labeled_samples(
        self, samples: Iterable[Any] | Samples, labels: Sequence[str], batch_size: int
    ) -> Iterator[Batch]:
        """Batch the samples that a model is fitted to, which have `labels`."""
        inputs = samples.inputs if isinstance(samples, Samples) else samples
        return self.batch_samples(inputs, batch_size)

    def _copy_sample(self, sample: Any) -> Any:
        """Copy a mutable sample: a generator may refill its buffer while the sample is queued."""
        return sample.copy() if isinstance(sample, np.ndarray | list | dict | bytearray) else sample

    @abstractmethod
    def _batch_iterable(self, samples: Any, batch_size: int) -> Iterator[Batch]: ...

    @abstractmethod
    def rebatch(self, batches: Iterable[Batch], batch_size: int) -> Iterator[Batch]:
        """Regroup `batches` for a worker that prefers `batch_size` samples."""

    @abstractmethod
    def conform_samples(self, samples: Samples) -> Samples:
        """Return labelled samples in this modality's layout, or raise InputError."""

    @abstractmethod
    def decode(self, batch: Batch) -> DecodedBatch:
        """Convert `batch` to an encoder's input. An unreadable sample raises nothing."""
