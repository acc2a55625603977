"""The head stage: from features to embeddings and class scores."""

from typing import NamedTuple, Protocol

import numpy as np

from zsl_runtime.backends.sessions import OnnxSession, SessionCache
from zsl_runtime.bundle.archive import TEXT_ENCODER_FILES
from zsl_runtime.bundle.class_bank import ClassBank, reduce_class_scores
from zsl_runtime.bundle.manifest import DescriptionSource
from zsl_runtime.errors import BundleError, InputError
from zsl_runtime.preprocessing.text import TextEncoder

_MAX_FLOATS_PER_CALL = 1 << 24
_ENTRY_BATCH_SIZE = 32


class EmbeddedBatch(NamedTuple):
    """Samples in the method's embedding space.

    Attributes:
        embeddings: (samples, embedding_dim).
        signals: (samples, 2): the out-of-distribution score and the gate's seen score.
        errors: The message for each index whose sample could not be read.
    """

    embeddings: np.ndarray
    signals: np.ndarray
    errors: dict[int, str]


class Head(Protocol):
    """A fitted method's functions over numpy arrays. Threads may share one."""

    def embed(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the embeddings and the signals of `features`."""

    def score(self, embeddings: np.ndarray, bank: ClassBank) -> np.ndarray:
        """Return raw scores, (samples, classes)."""

    def entry(self, descriptions: np.ndarray) -> np.ndarray:
        """Return the bank rows of `descriptions`, (classes, rows_per_class, row_dim)."""

    def teach(self, rows: np.ndarray, means: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Move each class's `rows` towards its examples' mean embedding by its weight."""

    def get_text_encoder(self, source: DescriptionSource) -> TextEncoder:
        """Return the pretrained text encoder of `source`, or raise InputError."""


class OnnxHead(Head):
    """A bundle's head graphs, on the CPU.

    Args:
        sessions: The bundle's sessions.
        pair_dim: The floats that `score` holds for each sample and bank row.
        embed_session: Replaces the CPU session of the `embed` graph.
    """

    def __init__(
        self, sessions: SessionCache, pair_dim: int, embed_session: OnnxSession | None = None
    ) -> None:
        self._sessions = sessions
        self._pair_dim = pair_dim
        self._embed_session = embed_session

    def embed(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Run the `embed` graph."""
        session = self._embed_session or self._sessions.get_session("embed")
        embeddings, signals = session(features=features)
        return embeddings, signals

    def score(self, embeddings: np.ndarray, bank: ClassBank) -> np.ndarray:
        """Run the `score` graph in bounded memory, and keep each class's best row."""
        session = self._sessions.get_session("score")
        batch_size = max(1, _MAX_FLOATS_PER_CALL // (len(bank.class_indices) * self._pair_dim))
        parts = [
            session(embeddings=embeddings[start : start + batch_size], **bank.graph_inputs)[0]
            for start in range(0, len(embeddings), batch_size)
        ]
        if parts[0].shape[1:] != bank.class_indices.shape:
            raise BundleError(
                f"{self._sessions.location}: score.onnx does not give a score for each row."
            )
        row_scores = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return reduce_class_scores(row_scores, bank.class_indices)

    def entry(self, descriptions: np.ndarray) -> np.ndarray:
        """Run the `entry` graph."""
        session = self._sessions.get_session("entry", multithreaded=True)
        parts = [
            session(descriptions=descriptions[start : start + _ENTRY_BATCH_SIZE])[0]
            for start in range(0, len(descriptions), _ENTRY_BATCH_SIZE)
        ]
        return np.concatenate(parts)

    def teach(self, rows: np.ndarray, means: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Run the `teach` graph."""
        return self._sessions.get_session("teach")(
            rows=rows.astype(np.float32),
            means=means.astype(np.float32),
            weights=weights.astype(np.float32),
        )[0]

    def get_text_encoder(self, source: DescriptionSource) -> TextEncoder:
        """Return the text encoder that `--with-text-encoder` put in the bundle."""
        files = self._sessions.files
        if source.text_encoder is None or not files.keys() >= TEXT_ENCODER_FILES:
            raise InputError(
                f"{self._sessions.location} describes classes through a pretrained text encoder, "
                "which it does not hold. Run `zsl classes add` where zsl's [train] extra is "
                "installed (in Python: text_encoder=zsl_train.load_text_encoder()), or export "
                "it again with --with-text-encoder."
            )
        session = self._sessions.get_session("text_encoder", multithreaded=True)
        return TextEncoder(
            source.text_encoder,
            files["tokenizer.json"],
            lambda ids, mask: session(ids=ids, mask=mask)[0],
        )
