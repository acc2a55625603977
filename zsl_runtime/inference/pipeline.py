"""The prediction pipeline: decoder, encoder, head and decision rule."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np

from zsl_runtime.backends.decoders import ParallelDecoder
from zsl_runtime.backends.encoders import Encoder
from zsl_runtime.backends.head import EmbeddedBatch, Head
from zsl_runtime.backends.loading import load_backend
from zsl_runtime.backends.options import BackendOptions
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.class_bank import ClassBank
from zsl_runtime.bundle.manifest import Manifest, Mode
from zsl_runtime.decision import DecisionRule, Decisions, find_best_seen_unseen, stack_scores
from zsl_runtime.errors import InputError
from zsl_runtime.inference.explanation import Explainer
from zsl_runtime.preprocessing.base import Batch, DecodedBatch
from zsl_runtime.results import STATUSES, Predictions, Ranking
from zsl_runtime.utils.concurrency import map_ordered
from zsl_runtime.utils.names import coerce_name

R = TypeVar("R")

MAX_SCORES_PER_BATCH = 1 << 22
_DEFAULT_BATCH_SIZE = 4096
_DEVICE_STAGE_COUNT = 3  # the upload, the encoder and the head
_MAX_CACHED_RULES = 64


class Decoder(Protocol):
    """The first stage. Each modality's preprocessor is one."""

    def decode(self, batch: Batch) -> DecodedBatch:
        """Convert `batch` to an encoder's input. An unreadable sample raises nothing."""


@dataclass(frozen=True)
class PredictionOptions:
    """The options of `Predictor.predict`."""

    mode: Mode = "gzsl"
    top_k: int = 1
    explain: bool = False
    only: tuple[str, ...] | None = None

    @classmethod
    def create(
        cls, mode: Mode, top_k: int, explain: bool, only: str | Iterable[str] | None
    ) -> "PredictionOptions":
        """Create the options. `only` is one class name or any iterable of them."""
        if only is None:
            return cls(mode, top_k, explain)
        return cls(mode, top_k, explain, tuple(flatten_names([only])))

    def __post_init__(self) -> None:
        if self.top_k < 1:
            raise InputError(f"top-k must be at least 1, not {self.top_k}.")
        if self.only is not None and not self.only:
            raise InputError("--only must name at least one class.")


def flatten_names(items: Iterable[object]) -> list[str]:
    """Return the class names in `items`, each of which is a name or an iterable of names."""
    return [
        coerce_name(name)
        for item in items
        for name in (
            item if isinstance(item, Iterable) and not isinstance(item, str | bytes) else [item]
        )
    ]


class ScoredBatch(NamedTuple):
    """A batch's embeddings, and its raw scores as (samples, classes)."""

    embedded: EmbeddedBatch
    scores: np.ndarray


@dataclass(frozen=True)
class Pipeline:
    """The stages, with one class bank and one calibration.

    It is immutable, so threads share it without locks: a change of classes creates a new one.
    """

    decoder: Decoder
    encoder: Encoder
    head: Head
    manifest: Manifest
    bank: ClassBank
    device: str = "cpu"
    _rules: dict[Hashable, DecisionRule] = field(default_factory=dict, init=False)

    @classmethod
    def load(cls, bundle: Bundle, options: BackendOptions) -> "Pipeline":
        """Create the stages of `bundle`."""
        backend = load_backend(bundle, options)
        return cls(
            decoder=backend.decoder,
            encoder=backend.encoder,
            head=backend.head,
            manifest=bundle.manifest,
            bank=bundle.bank,
            device=backend.device,
        )

    @property
    def batch_size(self) -> int:
        """The encoder's batch size, limited so that the scores' memory is bounded."""
        max_size = max(1, MAX_SCORES_PER_BATCH // len(self.bank.class_indices))
        return min(self.encoder.batch_size or _DEFAULT_BATCH_SIZE, max_size)

    def replace_bank(self, bank: ClassBank) -> "Pipeline":
        """Return a copy with other classes."""
        return replace(self, bank=bank)

    def replace_manifest(self, **changes: object) -> "Pipeline":
        """Return a copy whose manifest has the field values in `changes`."""
        return replace(self, manifest=msgspec.structs.replace(self.manifest, **changes))

    def replace_calibration(self, **changes: object) -> "Pipeline":
        """Return a copy whose calibration has the field values in `changes`."""
        calibration = msgspec.structs.replace(self.manifest.calibration, **changes)
        return self.replace_manifest(calibration=calibration)

    def get_rule(self, mode: Mode, only: tuple[str, ...] | None = None) -> DecisionRule:
        """Return the decision rule of `mode`, restricted to the classes in `only`.

        Raises:
            InputError: A name in `only` is not listed, or there is no class to choose.
        """
        rule = self._rules.get((mode, only))
        if rule is None:
            bank = self.bank
            allowed_classes = None if only is None else [bank.index[name] for name in only]
            rule = DecisionRule.create(
                self.manifest.calibration, bank.seen, bank.score_bias, mode, allowed_classes
            )
            if len(self._rules) >= _MAX_CACHED_RULES:
                self._rules.clear()
            self._rules[mode, only] = rule
        return rule

    def list_samples(self, batch: Batch) -> Any:
        """Return the images or the rows of `batch`, for `compute_fingerprints`."""
        return batch.values

    def embed(self, batch: Batch) -> EmbeddedBatch:
        """Return the embeddings of `batch`, from the best features that the encoder can give."""
        values, errors = self.decoder.decode(batch)
        embeddings, signals = self.head.embed(self.encoder.encode(values).refine_all())
        return EmbeddedBatch(embeddings, signals, errors)

    def score(self, batch: Batch, *, low_latency: bool = False) -> ScoredBatch:
        """Return the raw scores of `batch`. The encoder refines only the uncertain samples."""
        values, errors = self.decoder.decode(batch)
        encoding = self.encoder.encode(values, low_latency=low_latency)
        scored = self._score_features(encoding.features, errors)
        if encoding.refine is None:
            return scored
        # Uncertainty is measured among all classes, so that scores do not depend on the mode.
        stacked = self.get_rule("gzsl").stack_candidates(scored.scores, scored.embedded.signals)
        refined = encoding.refine(stacked)
        return scored if refined is None else self._score_features(refined, errors)

    def _score_features(self, features: np.ndarray, errors: dict[int, str]) -> ScoredBatch:
        embeddings, signals = self.head.embed(features)
        scores = self.head.score(embeddings, self.bank)
        return ScoredBatch(EmbeddedBatch(embeddings, signals, errors), scores)

    def decide(self, scored: ScoredBatch, mode: Mode = "gzsl") -> Decisions:
        """Apply the decision rule of `mode` to `scored`."""
        return self.get_rule(mode).decide(scored.scores, scored.embedded.signals)

    def compare_seen_unseen(self, scored: ScoredBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return `find_best_seen_unseen` of the stacked scores at γ = 0."""
        stacked = stack_scores(
            scored.scores,
            scored.embedded.signals,
            self.bank.seen,
            self.manifest.calibration.gate,
            score_bias=self.bank.score_bias,
        )
        return find_best_seen_unseen(stacked, self.bank.seen)

    def predict(
        self, batch: Batch, options: PredictionOptions, *, low_latency: bool = False
    ) -> Predictions:
        """Run every stage on `batch`: on all cores if `low_latency`, or else on this thread."""
        scored = self.score(batch, low_latency=low_latency)
        rule = self.get_rule(options.mode, options.only)
        decisions = rule.decide(scored.scores, scored.embedded.signals)
        status = (~self.bank.seen).view(np.int8)[decisions.nearest]
        status[decisions.unknown] = STATUSES.index("unknown")
        status[list(scored.embedded.errors)] = STATUSES.index("error")
        top, explanations = self._rank_classes(scored.embedded.embeddings, decisions, options)
        return Predictions(
            classes=self.bank.names,
            inputs=batch.names,
            status=status,
            nearest=decisions.nearest,
            confidence=decisions.confidence,
            novelty=decisions.novelty,
            errors=scored.embedded.errors,
            top=top,
            explanations=explanations,
        )

    def _rank_classes(
        self, embeddings: np.ndarray, decisions: Decisions, options: PredictionOptions
    ) -> tuple[list[Ranking], list[Ranking]]:
        """Return each sample's top classes and explanation, as far as `options` asks for them."""
        top: list[Ranking] = []
        explanations: list[Ranking] = []
        if options.top_k == 1 and not options.explain:
            return top, explanations
        rule = self.get_rule(options.mode, options.only)
        order = np.argsort(-decisions.stacked, axis=1, kind="stable")[:, : max(2, options.top_k)]
        ranked_classes = rule.candidates[order].tolist()
        if options.top_k > 1:
            probabilities = np.take_along_axis(rule.compute_probabilities(decisions), order, 1)
            top = [
                [(self.bank.names[index], value) for index, value in zip(*row, strict=True)]
                for row in zip(ranked_classes, probabilities.tolist(), strict=True)
            ]
        if options.explain:
            explainer = Explainer(self.head, self.manifest.sources, self.bank)
            explanations = explainer.explain(embeddings, [row[:2] for row in ranked_classes])
        return top, explanations

    def predict_batches(
        self, batches: Iterable[Batch], options: PredictionOptions, threads: int
    ) -> Iterator[Predictions]:
        """Predict `batches` lazily and in order, on `threads` cores."""
        self.get_rule(options.mode, options.only)  # raises now, not at the first result
        return self.map_batches(partial(self.predict, options=options), batches, threads)

    def map_batches(
        self, function: Callable[[Batch], R], batches: Iterable[Batch], threads: int
    ) -> Iterator[R]:
        """Apply `function`, which runs the stages, to a bounded queue of `batches`, in order.

        On the CPU, each of `threads` workers takes a batch through all stages, which keeps its
        pixels in one core's cache. With a device, the cores belong to the decoder's threads, and a
        worker only moves its batch from stage to stage, so that the stages overlap.
        """
        if not isinstance(self.decoder, ParallelDecoder):
            return map_ordered(function, batches, threads)
        # A queued batch may hold full-size frames, so none is read before a worker is free.
        worker_count = self.decoder.count_concurrent_batches(self.batch_size) + _DEVICE_STAGE_COUNT
        return map_ordered(function, batches, worker_count, max_pending=worker_count)
