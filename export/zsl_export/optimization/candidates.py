"""Candidate encoders: how each is generated, and what the accuracy check says of it."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from zsl_export.cascade.graph import build_cascade_graph
from zsl_export.cascade.model import CascadeModel
from zsl_export.optimization.accuracy_check import AccuracyCheck, CandidatePredictions
from zsl_export.optimization.calibration_data import TrainingImages
from zsl_export.optimization.config import SearchConfig
from zsl_export.optimization.result import CandidateResult
from zsl_export.optimization.threshold_search import search_threshold
from zsl_export.quantization.convert import convert_encoder
from zsl_export.quantization.timm_vit import is_supported_vit, supports_cascade
from zsl_runtime.backends import diagnostics, providers
from zsl_runtime.backends.cascade import CASCADE_BATCH_SIZE, run_cascade_stage
from zsl_runtime.backends.sessions import OnnxSession
from zsl_runtime.bundle.manifest import CascadeSpec, Precision
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_train.core.linalg import compute_whitened_prototypes
from zsl_train.data.splits import create_full_fold, select_distillation_set
from zsl_train.data.statistics import FitData
from zsl_train.encoders.distillation import (
    LONG_SCHEDULE,
    SHORT_SCHEDULE,
    Distiller,
)
from zsl_train.encoders.fusion import AnyImageEncoder
from zsl_train.encoders.image import ImageEncoder
from zsl_train.model_selection.fold_evaluation import FoldPredictions

MIN_FP16_COSINE = 0.999  # of every image, where no validation fold can measure the drop


@dataclass(frozen=True)
class Candidate:
    """An evaluated encoder."""

    result: CandidateResult
    encoder: nn.Module  # in float, for the parity check
    graph: bytes
    predictions: list[FoldPredictions]  # one for each fold
    refit_features: Tensor | None = None  # set if it was evaluated with refitted heads


def _measure_milliseconds(function: Callable[[], object]) -> float:
    return 1000 * min(timeit.repeat(function, number=1, repeat=6))


def _measure_single_stage(graph: bytes, pixels: Tensor) -> float:
    session = OnnxSession(graph, "The encoder")
    return _measure_milliseconds(lambda: session(pixels=pixels[:1].numpy()))


def _create_session(graph: bytes, precision: Precision) -> OnnxSession:
    """Return a session on the CPU or, for fp16, on a GPU if there is one."""
    use_gpu = (
        precision == "fp16" and providers.is_compiled_in("cuda") and diagnostics.list_gpu_names()
    )
    gpu_providers = (providers.create_cuda_provider(),) if use_gpu else ()
    return OnnxSession(graph, "The encoder", providers=gpu_providers)


def generate_fp16_without_folds(encoder: AnyImageEncoder, pixels: Tensor) -> Candidate:
    """Return `encoder` in fp16. It passes if its features of `pixels` match the float ones."""
    expected = encoder(pixels.to(encoder.device)).cpu()
    graph = convert_encoder("fp16", encoder, pixels)
    (actual,) = _create_session(graph, "fp16")(pixels=pixels.numpy())
    min_cosine = float(cosine_similarity(torch.from_numpy(actual), expected).nan_to_num().min())
    result = CandidateResult(
        precision="fp16",
        image_size=encoder.spec.image_size,
        milliseconds=_measure_single_stage(graph, pixels),
        drop=None,
        passed=min_cosine >= MIN_FP16_COSINE,
        min_cosine=min_cosine,
    )
    return Candidate(result, encoder, graph, predictions=[])


class _DistillationSet(NamedTuple):
    """Images that a candidate is distilled on. The accuracy check must exclude `classes`."""

    refs: list[SampleRef]
    features: Tensor
    classes: frozenset[int]


class CandidateGenerator:
    """Distils and quantises encoders, and passes their features to the accuracy check."""

    def __init__(self, images: TrainingImages, check: AccuracyCheck, config: SearchConfig) -> None:
        self._images = images
        self._check = check
        self._config = config
        self._distillation_set = self._select_distillation_set(config.min_distillation_size)
        self._coarse_encoders: dict[int, ImageEncoder] = {}

    def _select_distillation_set(self, min_size: int) -> _DistillationSet | None:
        """Return at least `min_size` images: unlabelled ones, or else a third of the classes'."""
        unlabelled, dataset = self._images.distillation_images, self._images.dataset
        indices = select_distillation_set(dataset, self._images.run.record.seed, min_size)
        if unlabelled and len(unlabelled.refs) >= max(min_size, len(indices)):
            return _DistillationSet(unlabelled.refs, unlabelled.features, frozenset())
        if not len(indices):
            return None
        refs = [dataset.samples.refs[index] for index in indices]
        classes = frozenset(dataset.labels[indices].tolist())
        return _DistillationSet(refs, dataset.features[indices], classes)

    @cached_property
    def _distiller(self) -> Distiller:
        assert self._distillation_set
        refs, features, _ = self._distillation_set
        dataset = self._images.dataset
        data = FitData(dataset, create_full_fold(dataset)).normalized
        whitening, _ = compute_whitened_prototypes(data, between=0, shrinkage=0.6)
        return Distiller(refs, features, data.mean, whitening)

    def _encode_images(
        self, graph: bytes, indices: np.ndarray, precision: Precision, image_size: int
    ) -> Tensor:
        session = _create_session(graph, precision)
        return self._images.encode_with_graph(
            graph,
            lambda pixels: session(pixels=pixels)[0],
            indices,
            image_size=image_size,
            batch_size=1,
            label=f"{precision} at {image_size} px",
        )

    def generate_single_stage(self, precision: Precision, image_size: int) -> Candidate:
        """Return the run's encoder at `precision` and `image_size`.

        A closed-form head is refitted, unless the features stay near the float encoder's.
        """
        images, check, run = self._images, self._check, self._images.run
        encoder = images.load_encoder(image_size)
        pixels = images.load_calibration_pixels(image_size)
        scale = image_size / images.artifact.spec.image_size
        distillation_set = self._distillation_set if scale < 1 and not run.encoder_weights else None
        if distillation_set:
            schedule = LONG_SCHEDULE if scale < 0.75 else SHORT_SCHEDULE
            self._distiller.distill(encoder, encoder, images.get_preprocessor(image_size), schedule)
        graph = convert_encoder(precision, encoder, pixels)

        def encode_validation_images(graph: bytes) -> Tensor:
            return self._encode_images(graph, check.validation_indices, precision, image_size)

        refit_features = None
        if run.encoder_weights:  # only a fold's own encoder was not tuned on its validation images
            encoders = (images.load_encoder(image_size, index) for index in range(len(run.folds)))
            graphs = (convert_encoder(precision, fold_encoder, pixels) for fold_encoder in encoders)
            fold_features = list(map(encode_validation_images, graphs))
            predictions = CandidatePredictions(check.predict_with_float_heads(fold_features))
        elif run.fold_heads or scale == 1 or (distillation_set and is_supported_vit(encoder)):
            predictions = check.predict(encode_validation_images(graph))
        else:  # tuned normalisation layers alone do not compensate for the smaller size
            all_indices = np.arange(len(run.labels))
            features = self._encode_images(graph, all_indices, precision, image_size)
            refit_features = features[: len(all_indices)]
            predictions = CandidatePredictions(check.predict_with_refitted_heads(refit_features))
        drop = check.estimate_drop(
            predictions, distillation_set.classes if distillation_set else ()
        )
        # Quantisation alone does little harm, and on a small job the upper bound would forbid it.
        passed = (drop.estimate if scale == 1 else drop.upper_bound) <= check.max_drop
        milliseconds = _measure_single_stage(graph, pixels)
        result = CandidateResult(precision, image_size, milliseconds, drop, passed)
        return Candidate(result, encoder, graph, predictions.folds, refit_features)

    def _build_cascade_model(self, image_size: int, patch_fraction: float) -> CascadeModel:
        images = self._images
        is_cached = image_size in self._coarse_encoders
        coarse = self._coarse_encoders.get(image_size) or images.load_encoder(image_size // 2)
        fine = images.load_encoder(image_size)
        assert supports_cascade(coarse) and supports_cascade(fine)
        model = CascadeModel(coarse.to(images.device), fine, patch_fraction)
        self._coarse_encoders[image_size] = coarse
        preprocessor = images.get_preprocessor(image_size)
        if self._distillation_set and not is_cached:
            self._distiller.distill(
                model.coarse,
                lambda pixels: model.run_coarse_stage(pixels).features,
                preprocessor,
                LONG_SCHEDULE,
            )
        if self._distillation_set and patch_fraction < 1:
            self._distiller.distill(model.fine, model, preprocessor, SHORT_SCHEDULE)
        return model

    def generate_cascade(self, image_size: int, patch_fraction: float) -> Candidate:
        """Return the cheapest int8 cascade whose fine stage takes `image_size`. Heads are kept.

        With a `patch_fraction` of 1, the fine stage is the whole encoder at its trained size.
        """
        images, check = self._images, self._check
        model = self._build_cascade_model(image_size, patch_fraction)
        pixels = images.load_calibration_pixels(image_size)
        graph = build_cascade_graph(model, pixels)
        session = OnnxSession(graph, "The encoder")

        def run_both_stages(batch: np.ndarray) -> np.ndarray:
            features, context = run_cascade_stage(session, batch)
            return np.hstack([features, run_cascade_stage(session, batch, context)[0]])

        features = images.encode_with_graph(
            graph,
            run_both_stages,
            check.validation_indices,
            image_size=image_size,
            batch_size=CASCADE_BATCH_SIZE,
            label=f"{image_size // 2} px, then {image_size} px",
        )
        coarse, fine = map(check.predict, features.chunk(2, dim=1))
        threshold = search_threshold(
            check,
            coarse,
            fine,
            self._config.fine_fractions,
            excluded_classes=self._distillation_set.classes if self._distillation_set else (),
            is_fine_whole=patch_fraction == 1,
        )
        batch = pixels[:CASCADE_BATCH_SIZE].numpy()
        coarse_ms = _measure_milliseconds(lambda: run_cascade_stage(session, batch))
        fine_ms = _measure_milliseconds(lambda: run_both_stages(batch)) - coarse_ms
        result = CandidateResult(
            precision="int8",
            image_size=image_size,
            milliseconds=(coarse_ms + threshold.fine_fraction * fine_ms) / len(batch),
            drop=threshold.drop,
            passed=threshold.drop.upper_bound <= check.max_drop,
            cascade=CascadeSpec(
                coarse_size=image_size // 2,
                min_margin=threshold.min_margin,
                top_score_weight=threshold.top_score_weight,
            ),
            fine_fraction=threshold.fine_fraction,
            patch_fraction=patch_fraction,
        )
        return Candidate(result, model, graph, threshold.predictions.folds)
