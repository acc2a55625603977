"""The search for the cheapest encoder that passes the accuracy check."""

import logging
import math
from dataclasses import replace
from functools import cached_property

import msgspec

from zsl_export.optimization.accuracy_check import AccuracyCheck
from zsl_export.optimization.calibration_data import TrainingImages
from zsl_export.optimization.candidates import (
    Candidate,
    CandidateGenerator,
    generate_fp16_without_folds,
)
from zsl_export.optimization.config import SearchConfig
from zsl_export.optimization.result import CandidateResult
from zsl_export.quantization.convert import MAX_FP16_ACTIVATION, measure_max_activation
from zsl_export.quantization.timm_vit import is_supported_vit, supports_cascade
from zsl_runtime.bundle.manifest import Precision
from zsl_runtime.errors import InputError
from zsl_train.model_selection.calibration import compute_validation_metrics
from zsl_train.run import Run

log = logging.getLogger(__name__)


class EncoderSearch:
    """Decides which candidates to generate, and keeps the cheapest that passes.

    Attributes:
        results: Every candidate that was tried, in order.
        best: The passing candidate with the lowest pixel cost, if there is one.
    """

    def __init__(self, images: TrainingImages, max_drop: float, config: SearchConfig) -> None:
        self._images = images
        self._config = config
        self._image_size = images.artifact.spec.image_size
        self._max_drop = max_drop
        self.results: list[CandidateResult] = []
        self.best: Candidate | None = None

    @cached_property
    def _check(self) -> AccuracyCheck:
        images = self._images
        features = images.check_images.features if images.check_images else None
        return AccuracyCheck(images.run, images.dataset, self._max_drop, features)

    @cached_property
    def _generator(self) -> CandidateGenerator:
        return CandidateGenerator(self._images, self._check, self._config)

    def _list_smaller_sizes(self) -> list[int]:
        """Return input sizes from 3/8 to 7/8 of the trained one, in whole patches."""
        encoder = self._images.pretrained_encoder
        if is_supported_vit(encoder) and encoder.model.attn_pool is not None:
            return []  # SigLIP 2 changes a fifth of its predictions at 2/3 of its size
        patch_size = encoder.patch_size
        full_size = self._image_size - self._image_size % patch_size
        patch_size = patch_size if patch_size >= 8 else 32
        step = patch_size * max(1, full_size // patch_size // 16)
        sizes = range(full_size, max(3 * full_size // 8, 2 * patch_size) - 1, -step)
        return sorted(size for size in sizes if size <= 7 * full_size / 8)

    def _record_candidate(self, candidate: Candidate) -> CandidateResult:
        result = candidate.result
        self.results.append(result)
        if result.drop:
            log.info("%s: validation H %+.1f", result.name, -result.drop.estimate)
        if result.passed and (not self.best or result.pixel_cost < self.best.result.pixel_cost):
            self.best = candidate
        return result

    def _try_single_stage(self, precision: Precision, image_size: int) -> bool:
        candidate = self._generator.generate_single_stage(precision, image_size)
        return self._record_candidate(candidate).passed

    def _bisect_sizes(self, precision: Precision, sizes: list[int]) -> None:
        index = len(sizes) - 1  # many jobs allow no smaller size, and the largest shows that
        while sizes:
            try:
                passed = self._try_single_stage(precision, sizes[index])
            except InputError:  # this architecture cannot take the size
                passed = False
            sizes = sizes[:index] if passed else sizes[index + 1 :]
            index = len(sizes) // 2

    @property
    def _best_cost(self) -> float:
        """The best candidate's work as a fraction of the whole encoder's; infinity without one."""
        return self.best.result.pixel_cost / self._image_size**2 if self.best else math.inf

    def _search_partial_cascades(self) -> None:
        patch_size = self._images.pretrained_encoder.patch_size
        max_grid = self._image_size // patch_size // 2
        for grid in range(max_grid, max(1, max_grid // 2), -max(1, max_grid // 8)):
            candidate = self._generator.generate_cascade(2 * grid * patch_size, patch_fraction=0.5)
            fine_fraction = self._record_candidate(candidate).fine_fraction
            if self.best is not candidate or fine_fraction > self._config.shrink_cascade_fraction:
                break

    def _search_cascades(self) -> None:
        coarse_grid, remainder = divmod(
            self._image_size, 2 * self._images.pretrained_encoder.patch_size
        )
        self._search_partial_cascades()
        if coarse_grid > 1 and not remainder and self._best_cost > self._config.sufficient_cost:
            candidate = self._generator.generate_cascade(self._image_size, patch_fraction=1)
            self._record_candidate(candidate)

    def _require_folds(self, target: str) -> None:
        if not self._images.run.folds:
            raise InputError(
                f"--optimize {target} measures each faster encoder's accuracy on validation folds, "
                "and this run has none. Train with images of at least 3 classes, or export without "
                f"--optimize {target}."
            )

    def search_cpu(self) -> None:
        """Try int8 cascades, then single stages at the trained size and below."""
        self._require_folds("cpu")
        encoder = self._images.pretrained_encoder
        if (
            self._config.use_cascade
            and supports_cascade(encoder)
            and not self._images.artifact.weights
        ):
            self._search_cascades()

        sizes = self._list_smaller_sizes()
        if self._best_cost > 1 and not self._try_single_stage("int8", self._image_size):
            self._bisect_sizes("fp32", [] if self.best else sizes)
        elif self._best_cost > self._config.sufficient_cost:
            max_pixel_count = self._best_cost * self._image_size**2
            self._bisect_sizes("int8", [size for size in sizes if size**2 < max_pixel_count])

    def search_int8(self) -> None:
        """Try only int8 at the trained size."""
        self._require_folds("int8")
        self._try_single_stage("int8", self._image_size)

    def search_gpu(self) -> None:
        """Try fp16 at the trained size and below, unless activations could overflow."""
        pixels = self._images.load_calibration_pixels(self._image_size)
        encoder = self._images.load_encoder()
        peak = measure_max_activation(encoder, pixels)
        if peak > MAX_FP16_ACTIVATION:
            log.warning("This encoder's activations reach %.0f, too near the limit of fp16.", peak)
        elif self._images.run.folds:
            if self._try_single_stage("fp16", self._image_size):
                self._bisect_sizes("fp16", self._list_smaller_sizes())
        else:
            self._record_candidate(generate_fp16_without_folds(encoder, pixels))

    def recalibrate_run(self, candidate: Candidate) -> Run:
        """Return the run as it was evaluated with `candidate`: recalibrated, perhaps refitted."""
        run, result = self._images.run, candidate.result
        if candidate.refit_features is not None:
            run = replace(run, head=self._check.refit_head(candidate.refit_features).cpu())
        if run.folds:
            calibration = self._check.recalibrate(candidate.predictions, candidate.refit_features)
            validation = run.manifest.validation | compute_validation_metrics(
                candidate.predictions, self._check.match_gamma(candidate.predictions)
            )
            run = run.replace_manifest(calibration=calibration, validation=validation)
        return run.replace_manifest(
            input=msgspec.structs.replace(
                run.manifest.input,
                image_size=result.image_size,
                precision=result.precision,
                cascade=result.cascade,
            ),
            provenance=run.manifest.provenance | {"optimised": result.name},
        )
