"""The encoder stage: from decoded samples to features."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from zsl_runtime.backends.sessions import SessionCache


class Encoding(NamedTuple):
    """An encoder's first result.

    Attributes:
        features: float32, (samples, feature_dim).
        refine: Set if more computation gives better features. It takes the stacked scores of
            `features`, or None to refine every sample, and returns None if nothing changes.
    """

    features: np.ndarray
    refine: Callable[[np.ndarray | None], np.ndarray | None] | None = None

    def refine_all(self) -> np.ndarray:
        """Return the best features of every sample."""
        refined = self.refine(None) if self.refine else None
        return self.features if refined is None else refined


class Encoder(Protocol):
    """Maps decoded samples to features. Threads may share one."""

    @property
    def batch_size(self) -> int | None:
        """The samples that a batch should have, or None if any number will do."""

    def encode(self, values: np.ndarray, *, low_latency: bool = False) -> Encoding:
        """Encode a batch: on all cores if `low_latency`, and otherwise on the calling thread."""


@dataclass(frozen=True)
class IdentityEncoder:
    """The encoder of a bundle whose samples are features already."""

    batch_size: int | None = None

    def encode(self, values: np.ndarray, *, low_latency: bool = False) -> Encoding:
        """Return `values` as the features."""
        return Encoding(values)


class CpuEncoder:
    """A bundle's single-stage image encoder on the CPU."""

    batch_size = 1  # dynamic int8 scales depend on the whole input, so images must not share one

    def __init__(self, sessions: SessionCache) -> None:
        self._sessions = sessions

    def encode(self, values: np.ndarray, *, low_latency: bool = False) -> Encoding:
        """Return the features of uint8 pixels."""
        session = self._sessions.get_session("encoder", multithreaded=low_latency)
        return Encoding(session(pixels=values)[0])


class ChunkedEncoder:
    """Splits a batch of any size into the chunks that another encoder takes in one call.

    Args:
        encoder: Its `batch_size` is the size of a chunk.
        batch_size: The samples that a batch should have; by default, one chunk.
    """

    def __init__(self, encoder: Encoder, batch_size: int | None = None) -> None:
        self._encoder = encoder
        self.batch_size = batch_size or encoder.batch_size

    def encode(self, values: np.ndarray, *, low_latency: bool = False) -> Encoding:
        """Return the concatenated encodings of the chunks."""
        chunk_size = self._encoder.batch_size or len(values)
        if len(values) <= chunk_size:
            return self._encoder.encode(values, low_latency=low_latency)
        encodings = [
            self._encoder.encode(values[start : start + chunk_size], low_latency=low_latency)
            for start in range(0, len(values), chunk_size)
        ]
        features = np.concatenate([encoding.features for encoding in encodings])
        can_refine = any(encoding.refine for encoding in encodings)
        return Encoding(features, partial(_refine_chunks, encodings) if can_refine else None)


def _refine_chunks(
    encodings: list[Encoding], stacked_scores: np.ndarray | None
) -> np.ndarray | None:
    parts = []
    is_changed = False
    start = 0
    for features, refine in encodings:
        stop = start + len(features)
        chunk_scores = None if stacked_scores is None else stacked_scores[start:stop]
        refined = refine(chunk_scores) if refine else None
        is_changed |= refined is not None
        parts.append(features if refined is None else refined)
        start = stop
    return np.concatenate(parts) if is_changed else None
