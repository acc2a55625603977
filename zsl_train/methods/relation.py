"""A relation network: the comparison of a sample with a description is itself learned.

Sung et al. 2018, Learning to Compare: Relation Network for Few-Shot Learning. Features are
standardised, so the description's network does not end in a ReLU. Scores are logits, because the
sigmoid saturates into ties.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.functional import relu

from zsl_train.core.networks import Network, NetworkMethod, create_linear
from zsl_train.core.trainer import Learner, TrainerConfig, run_training, step_optimizers
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Count

_INPUT_NORM = 4  # of features and descriptions; much larger ones saturate the sigmoid permanently
_INITIAL_LOGIT = -3  # few pairs match
_DESCRIPTION_WEIGHT_DECAY = 1e-5


class Config(TrainerConfig, frozen=True, kw_only=True):
    """The settings of `relation`.

    Attributes:
        description_hidden: The hidden dimension of the description network.
        hidden: The hidden dimension of the relation module.
    """

    PAPER: ClassVar[dict[str, Any]] = {
        "steps": 200_000,
        "rate": 1e-5,
        "halve_every": 30_000,
        "validate_every": 2000,
        "patience": 100,
        "description_hidden": 1200,
        "hidden": 1200,
    }
    steps: Count = 5000
    batch: Count = 32
    halve_every: Count | None = 1250
    validate_every: Count = 500
    description_hidden: Count = 512
    hidden: Count = 256


class DescriptionNetwork(Network):
    """g(a)."""

    STORED_KEYS: ClassVar[Mapping[str, str]] = {"hidden_layer": "first", "output_layer": "second"}
    hidden_layer: nn.Linear
    output_layer: nn.Linear

    def forward(self, descriptions: Tensor) -> Tensor:
        """Map descriptions to the feature space."""
        return self.output_layer(relu(self.hidden_layer(descriptions)))


class RelationModule(Network):
    """r(x, g(a)). Its first layer is split by input, so that pairs can share each projection."""

    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        "sample_layer": "of_sample",
        "class_layer": "of_class",
        "output_layer": "verdict",
    }
    sample_layer: nn.Linear
    class_layer: nn.Linear
    output_layer: nn.Linear

    def forward(self, embeddings: Tensor, rows: Tensor) -> Tensor:
        """Return (samples, rows) logits, from the outputs of `sample_layer` and `class_layer`."""
        hidden = relu(embeddings[:, None] + rows)
        return hidden @ self.output_layer.weight[0] + self.output_layer.bias


class Relation(NetworkMethod):
    """Scores each pair of a sample and a class with the relation module."""

    config_type = Config
    similarity = "dot"
    rows_are_embeddings = False
    iterative = True
    NETWORK_TYPES: ClassVar[Mapping[str, type[Network]]] = {
        "description_network": DescriptionNetwork,
        "relation_module": RelationModule,
    }
    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        **NetworkMethod.STORED_KEYS,
        "feature_divisor": "deviation",
        "description_offset": "centre",
        "description_scale": "gain",
    }
    config: Config
    description_network: DescriptionNetwork
    relation_module: RelationModule
    mean: Tensor
    feature_divisor: Tensor
    description_offset: Tensor
    description_scale: Tensor

    @classmethod
    def fit(cls, data: FitData, config: Config) -> "Relation":
        """Minimise the squared error between each pair's sigmoid and its 0/1 match."""
        return run_training(RelationLearner, data, config)

    @property
    def pair_dim(self) -> int:
        """The relation module computes a hidden vector for each pair."""
        return self.config.hidden

    def embed(self, features: Tensor) -> Tensor:
        """Return the samples' part of the relation module's first layer."""
        return self.relation_module.sample_layer((features - self.mean) / self.feature_divisor)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return the classes' part of the relation module's first layer."""
        inputs = (self.scaled(descriptions) - self.description_offset) * self.description_scale
        return self.relation_module.class_layer(self.description_network(inputs))

    def score(
        self, embeddings: Tensor, bank: Tensor, class_indices: Tensor, seen: Tensor
    ) -> Tensor:
        """Return the logit of each pair."""
        return self.relation_module(embeddings, bank)


class RelationLearner(Learner[Relation, Config]):
    """Trains both networks on every pair of a sample and a class within a batch."""

    def __init__(self, data: FitData, config: Config) -> None:
        super().__init__(data, config)
        feature_dim = len(data.deviation)
        self.feature_divisor = data.deviation * feature_dim**0.5 / _INPUT_NORM
        self.features = ((data.features - data.mean) / self.feature_divisor).float()
        descriptions = base.scaled(data, config).float()
        self.description_offset = descriptions.mean(0)
        self.description_scale = _INPUT_NORM / descriptions.std(0).norm().clamp(min=1e-6)
        self.descriptions = (descriptions - self.description_offset) * self.description_scale

        self.description_network = DescriptionNetwork(
            hidden_layer=create_linear(descriptions.shape[1], config.description_hidden),
            output_layer=create_linear(config.description_hidden, feature_dim),
        ).to(data.device)
        self.relation_module = RelationModule(
            sample_layer=create_linear(feature_dim, config.hidden),
            class_layer=create_linear(feature_dim, config.hidden, bias=False),
            output_layer=create_linear(config.hidden, 1),
        ).to(data.device)
        nn.init.constant_(self.relation_module.output_layer.bias, _INITIAL_LOGIT)
        self.add_optimizer(
            self.description_network.parameters(),
            config.rate,
            weight_decay=_DESCRIPTION_WEIGHT_DECAY,
        )
        self.add_optimizer(self.relation_module.parameters(), config.rate)

    def train_step(self) -> Tensor:
        """Update both networks once, and return the loss."""
        indices = self.sample_batch_indices()
        labels = self.data.labels[indices]
        relation = self.relation_module
        with self.autocast():
            rows = relation.class_layer(self.description_network(self.descriptions[labels]))
            logits = relation(relation.sample_layer(self.features[indices]), rows)
        # A column for each sample's class keeps shapes fixed; weights make each class count once.
        targets = (labels[:, None] == labels).float()
        column_weights = 1 / targets.sum(0)
        column_losses = (logits.float().sigmoid() - targets).square().mean(0)
        loss = (column_losses * column_weights).sum() / column_weights.sum()
        return step_optimizers(loss, *self.optimizers)

    def create_method(self, config: Config) -> Relation:
        """Return both networks with the statistics that scale their inputs."""
        return Relation.of(
            self.data,
            config,
            mean=self.data.mean,
            feature_divisor=self.feature_divisor,
            description_offset=self.description_offset,
            description_scale=self.description_scale,
            **self.description_network.state_dict(prefix="description_network."),
            **self.relation_module.state_dict(prefix="relation_module."),
        )
