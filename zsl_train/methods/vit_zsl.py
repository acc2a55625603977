"""A vision transformer, fine-tuned to output descriptions.

Alamri and Dutta 2021, Multi-Head Self-Attention via Vision Transformer for Zero-Shot Learning.
By default the head is first trained on the frozen features and only the last blocks are tuned.
Images are flipped only when all blocks are tuned, since otherwise their tokens are computed once.
"""

import logging
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, normalize
from torch.nn.parallel import DistributedDataParallel

from zsl_train.core.trainer import Learner, TrainerConfig, run_training, step_optimizers
from zsl_train.data.statistics import FitData
from zsl_train.devices import autocast_bfloat16, get_rank_and_world_size, stack_on_device
from zsl_train.encoders.finetuning import FineTuner
from zsl_train.methods import base
from zsl_train.methods.base import Count, Method, Positive

log = logging.getLogger(__name__)

# One step of Adam would overshoot regression targets of norm 1. Cosine scores ignore the norm.
_TARGET_NORM = 30
_PRETRAINING_BATCH_SIZE = 256
_HEAD_WEIGHT_DECAY = 1e-5
_ENCODER_WEIGHT_DECAY = 1e-4


class Config(TrainerConfig, frozen=True, kw_only=True):
    """The settings of `vit-zsl`.

    Attributes:
        blocks: The number of final encoder blocks to tune; 0 leaves the encoder frozen.
        encoder_rate: The encoder's learning rate.
        head_steps: The number of initial steps on frozen features. More than the default overfit.
        loss: Cross-entropy over the seen classes, or the squared error from the description.
    """

    PAPER: ClassVar[dict[str, Any]] = {  # its epochs, as steps over CUB's 7,057 samples
        "blocks": "all",
        "steps": 17_600,
        "halve_every": 2200,
        "validate_every": 220,
        "patience": 80,
        "head_steps": 0,
        "encoder_rate": 1e-5,
        "gate": "softmax",
    }
    steps: Count = 300
    batch: Count = 32
    validate_every: Count = 100
    halve_every: Count | None = 75
    blocks: Annotated[int, Meta(ge=0)] | Literal["all"] = 4
    encoder_rate: Positive = 2e-5
    head_steps: Annotated[int, Meta(ge=0)] = 100
    loss: Literal["classify", "regress"] = "classify"


class VitZsl(Method):
    """Projects features linearly to the description space."""

    config_type = Config
    rows_are_embeddings = False
    iterative = True
    config: Config
    projection: Tensor

    @property
    def similarity(self) -> str:  # type: ignore[override]
        """The similarity that matches `config.loss`."""
        return "dot" if self.config.loss == "classify" else "cosine"

    @classmethod
    def fit(cls, data: FitData, config: Config) -> "VitZsl":
        """Train the projection and, if the samples are images, the encoder's last `blocks`."""
        if config.blocks and data.dataset.encoder is None:
            log.warning("These samples are not images, so vit-zsl trains only its head.")
            config = msgspec.structs.replace(config, blocks=0)
        return run_training(VitZslLearner, data, config)

    def embed(self, features: Tensor) -> Tensor:
        """Return the predicted descriptions."""
        projected = features @ self.projection
        return projected if self.config.loss == "classify" else normalize(projected)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return the scaled descriptions as unit rows."""
        return normalize(self.scaled(descriptions))


class VitZslModel(nn.Module):
    """Every trained weight: the projection, (features, descriptions), and any tuned encoder."""

    def __init__(
        self, projection: Tensor, finetuner: FineTuner | None, *, mixed_precision: bool
    ) -> None:
        super().__init__()
        self.projection = nn.Parameter(projection)
        self.finetuner = finetuner
        self.mixed_precision = mixed_precision

    def forward(self, inputs: Tensor) -> Tensor:
        """Return float32 predicted descriptions of the fine-tuner's inputs, or else of features."""
        if self.finetuner is not None:
            with autocast_bfloat16(inputs.device, enabled=self.mixed_precision):
                inputs = self.finetuner(inputs)
        return inputs.float() @ self.projection


class VitZslLearner(Learner[VitZsl, Config]):
    """Trains on class-balanced batches, which the processes of `torchrun` divide among them."""

    capturable = False

    def __init__(self, data: FitData, config: Config) -> None:
        super().__init__(data, config)
        self.features = data.features
        self.descriptions = normalize(base.scaled(data, config).float())
        self.sampling_weights = (1 / data.counts)[data.labels].float()
        feature_dim = self.features.shape[1]
        description_dim = self.descriptions.shape[1]
        projection = torch.randn(feature_dim, description_dim).to(data.device) / feature_dim
        finetuner = None
        if data.dataset.encoder is not None and config.blocks:
            block_count = None if config.blocks == "all" else config.blocks
            finetuner = FineTuner(data.dataset.encoder, block_count)
        self.model = VitZslModel(projection, finetuner, mixed_precision=config.mixed_precision)
        self.head_optimizer = self.add_optimizer(
            [self.model.projection], config.rate, weight_decay=_HEAD_WEIGHT_DECAY
        )
        if finetuner is not None:
            self.finetuning_inputs = data.dataset.get_finetuning_inputs(finetuner)
            self.add_optimizer(
                finetuner.get_trainable_weights().values(),
                config.encoder_rate,
                weight_decay=_ENCODER_WEIGHT_DECAY,
            )

    @cached_property
    def _parallel_model(self) -> nn.Module:
        """`model`, with its gradients averaged over all processes.

        It is created at the first step, as the backward passes of `pretrain` must not reach its
        hooks. A cached property is not a submodule, so `state_dict` holds each weight once.
        """
        _, world_size = get_rank_and_world_size()
        if world_size == 1:
            return self.model
        # A static graph may have parameters that get no gradient, as some timm models do.
        return DistributedDataParallel(self.model, static_graph=True)

    def _compute_loss(self, predicted_descriptions: Tensor, labels: Tensor) -> Tensor:
        if self.config.loss == "regress":
            return mse_loss(predicted_descriptions, _TARGET_NORM * self.descriptions[labels])
        return cross_entropy(predicted_descriptions @ self.descriptions.T, labels)

    def _sample_balanced_indices(self, count: int) -> Tensor:
        return torch.multinomial(self.sampling_weights, count, replacement=True)

    def _load_inputs(self, indices: Tensor, flip_mask: Tensor) -> Tensor:
        """Return the model's inputs for some training samples. Only pixels can be flipped."""
        finetuner = self.model.finetuner
        if finetuner is None:
            return self.features[indices]
        dataset_indices = self.data.fold.train_indices[indices.cpu().numpy()]
        rows = [self.finetuning_inputs[index] for index in dataset_indices]
        inputs = stack_on_device(rows, indices.device)
        return inputs if finetuner.block_count else inputs.flip(2).where(flip_mask, inputs)

    def pretrain(self) -> None:
        """Train the projection alone on the frozen features, identically in every process."""
        for _ in range(self.config.head_steps):
            indices = self._sample_balanced_indices(_PRETRAINING_BATCH_SIZE)
            predicted = self.features[indices].float() @ self.model.projection
            loss = self._compute_loss(predicted, self.data.labels[indices])
            step_optimizers(loss, self.head_optimizer)

    def train_step(self) -> Tensor:
        """Update all weights once. The returned loss, averaged over processes, is the batch's."""
        # Every process samples the same batch and takes its own shard of it.
        rank, world_size = get_rank_and_world_size()
        batch_size = max(self.config.batch, world_size)
        indices = self._sample_balanced_indices(batch_size)[rank::world_size]
        flip_mask = torch.rand(batch_size, 1, 1, 1, device=indices.device)[rank::world_size] < 0.5
        predicted = self._parallel_model(self._load_inputs(indices, flip_mask))
        # Shards can differ in size, so each is weighted to make their average the batch's mean.
        shard_weight = len(indices) * world_size / batch_size
        loss = shard_weight * self._compute_loss(predicted, self.data.labels[indices])
        return step_optimizers(loss, *self.optimizers)

    def create_method(self, config: Config) -> VitZsl:
        """Return the projection, with any tuned weights as its `encoder_weights`."""
        method = VitZsl.of(self.data, config, projection=self.model.projection)
        if self.model.finetuner is not None:
            method.encoder_weights = self.model.finetuner.copy_weights()
        return method
