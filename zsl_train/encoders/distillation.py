"""Distillation of an encoder into a cheaper one, by tuning only its normalisation layers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_runtime.utils.progress import track_progress
from zsl_train.devices import FastLinear, autocast_bfloat16
from zsl_train.encoders.extraction import load_pixel_batches
from zsl_train.encoders.fusion import AnyImageEncoder

_NORM_TYPES = (nn.LayerNorm, nn.BatchNorm2d, nn.GroupNorm)
_BATCH_SIZE = 8
_WARMUP_FRACTION = 0.05


class Schedule(NamedTuple):
    """One pass over at most `sample_count` images, at a rate relative to each layer's weights."""

    sample_count: int
    learning_rate: float


SHORT_SCHEDULE = Schedule(1000, 1e-3)
LONG_SCHEDULE = Schedule(2400, 4e-3)  # for a student that starts far from the teacher


class Distiller:
    """Tunes a student's normalisation layers, which have too few weights to memorise images.

    Args:
        refs: The distillation set, in random order.
        targets: The teacher's features of `refs`.
        mean: The mean of the teacher's L2-normalised features.
        whitening: The matrix that whitens them. The loss compares whitened features.
    """

    def __init__(
        self, refs: Sequence[SampleRef], targets: Tensor, mean: Tensor, whitening: Tensor
    ) -> None:
        self._refs = refs
        self._targets = targets
        self._mean = mean.float()
        self._whitening = whitening.float()

    def _compute_loss(self, features: Tensor, targets: Tensor) -> Tensor:
        actual, expected = [
            (normalize(x) - self._mean) @ self._whitening for x in (features, targets)
        ]
        log_norm_ratio = (
            features.norm(dim=1) / targets.norm(dim=1)
        ).log()  # some methods use norms
        return (log_norm_ratio**2 - cosine_similarity(actual, expected)).mean()

    @torch.enable_grad()
    def distill(
        self,
        student: AnyImageEncoder,
        encode_fn: Callable[[Tensor], Tensor],
        preprocessor: ImagePreprocessor,
        schedule: Schedule,
    ) -> None:
        """Tune `student` in place.

        Args:
            student: The frozen encoder whose normalisation layers are tuned.
            encode_fn: Maps pixels to features through `student`.
            preprocessor: Gives the pixels that `encode_fn` takes.
            schedule: The length and the learning rate.
        """
        norms = [
            module
            for module in student.modules()
            if isinstance(module, _NORM_TYPES) and module.weight is not None
        ]
        if not norms:
            return
        groups = [
            {
                "lr": schedule.learning_rate * norm.weight.abs().mean().item(),
                "params": norm.requires_grad_().parameters(),
            }
            for norm in norms
        ]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        target_batches = self._targets[: schedule.sample_count].split(_BATCH_SIZE)
        step_count = len(target_batches)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda step: min(
                (step + 1) / (_WARMUP_FRACTION * step_count + 1), 1 - step / step_count
            ),
        )
        pixel_batches = load_pixel_batches(
            self._refs[: schedule.sample_count], preprocessor, _BATCH_SIZE
        )
        batches = zip(pixel_batches, target_batches, strict=True)
        for pixels, targets in track_progress(batches, "Distilling", step_count):
            with autocast_bfloat16(student.device), FastLinear():
                features = encode_fn(pixels.to(student.device))
            self._compute_loss(features.float(), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        student.requires_grad_(False)
