"""A feature generator, a regressor back to descriptions and a discriminator, trained together.

Huang et al. 2019, Generative Dual Adversarial Network for Generalized Zero-Shot Learning.
Features are standardised, so no network ends in a ReLU. Seen classes are stored as k-means centres
unless `keep_samples` is set.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn.functional import dropout, mse_loss, relu

from zsl_train.core.linalg import sample_fixed_noise, select_representatives
from zsl_train.core.networks import Network, NetworkMethod, apply_with_float32_bias, create_linear
from zsl_train.core.trainer import Learner, TrainerConfig, run_training, step_optimizers
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Count, Positive

_ENCODER_DROPOUT = 0.3
_AUXILIARY_WEIGHT = 0.1  # of the cycle loss and of each term in the regressed descriptions


class Config(TrainerConfig, frozen=True, kw_only=True):
    """The settings of `gdan`.

    Attributes:
        critic_rate: The discriminator's learning rate.
        pretraining: The number of steps that train only the conditional VAE.
        rule: The network that predicts: "nearest" is 1-NN among generated features.
        encoder_hidden: The encoder's two hidden dimensions.
        hidden: The hidden dimension of the generator and the discriminator.
        regressor_hidden: The regressor's hidden dimension.
        noise: The latent dimension.
        generated: The number of bank rows of an unseen class.
        seen_rows: The maximum number of bank rows of a seen class.
    """

    PAPER: ClassVar[dict[str, Any]] = {  # its epochs, as steps over CUB's 7,057 samples
        "pretraining": 37_000,
        "steps": 27_500,
        "validate_every": 550,
        "patience": 50,
        "rate": 1e-4,
        "critic_rate": 1e-5,
        "generated": 500,
        "seen_rows": 500,
        "encoder_hidden": (1200, 600),
        "hidden": 800,
        "regressor_hidden": 600,
        "noise": 100,
    }
    steps: Count = 2000
    validate_every: Count = 200
    rate: Positive = 5e-4
    critic_rate: Positive = 5e-5
    pretraining: Annotated[int, Meta(ge=0)] = 1000
    rule: Literal["nearest", "regressor", "discriminator"] = "nearest"
    encoder_hidden: tuple[Count, Count] = (512, 256)
    hidden: Count = 800
    regressor_hidden: Count = 600
    noise: Count = 16
    generated: Count = 32
    seen_rows: Count = 4


class LatentEncoder(Network):
    """The encoder of the conditional VAE. It is used only in training."""

    first_layer: nn.Linear
    second_layer: nn.Linear
    output_layer: nn.Linear

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log variance of the latent distribution."""
        hidden = dropout(relu(self.first_layer(features)), _ENCODER_DROPOUT)
        hidden = relu(self.second_layer(hidden))
        mean, log_variance = self.output_layer(hidden).float().chunk(2, dim=1)
        return mean, log_variance


class Generator(Network):
    """G(a, z), the decoder of the conditional VAE. Its first layer is split by input."""

    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        "description_layer": "describe",
        "noise_layer": "perturb",
        "output_layer": "output",
    }
    description_layer: nn.Linear
    noise_layer: nn.Linear
    output_layer: nn.Linear

    def forward(self, conditions: Tensor, noise: Tensor) -> Tensor:
        """Return features, given `conditions` from `description_layer`."""
        hidden = relu(conditions + self.noise_layer(noise))
        return apply_with_float32_bias(self.output_layer, hidden)


class Regressor(Network):
    """R(x)."""

    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        "hidden_layer": "regress",
        "output_layer": "regress_out",
    }
    hidden_layer: nn.Linear
    output_layer: nn.Linear

    def forward(self, features: Tensor) -> Tensor:
        """Return the predicted description of each sample."""
        return self.output_layer(relu(self.hidden_layer(features)))


class Discriminator(Network):
    """d(x, a). Its first layer is split by input, so that pairs can share each projection."""

    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        "feature_layer": "match_features",
        "description_layer": "match_description",
        "output_layer": "verdict",
    }
    feature_layer: nn.Linear
    description_layer: nn.Linear
    output_layer: nn.Linear

    def forward(self, features: Tensor, descriptions: Tensor) -> Tensor:
        """Return the match score of each sample with the description in the same row."""
        return self.score_projections(
            self.feature_layer(features), self.description_layer(descriptions)
        )

    def score_projections(
        self, projected_features: Tensor, projected_descriptions: Tensor
    ) -> Tensor:
        """Return float32 match scores, from broadcastable outputs of the two input layers."""
        hidden = relu(projected_features + projected_descriptions)
        return (hidden @ self.output_layer.weight[0]).float() + self.output_layer.bias


def compute_kl_divergence(mean: Tensor, log_variance: Tensor) -> Tensor:
    """Return the batch mean of the KL divergence of a diagonal Gaussian from N(0, I)."""
    return (log_variance.exp() + mean**2 - 1 - log_variance).sum(1).mean() / 2


def sample_negative_labels(labels: Tensor, class_count: int) -> Tensor:
    """Return, for each label, a uniformly random different one."""
    return (labels + torch.randint_like(labels, 1, class_count)) % class_count


class Gdan(NetworkMethod):
    """Predicts with the one network that `config.rule` selects, and stores no other."""

    config_type = Config
    similarity = "euclidean"
    iterative = True
    NETWORK_TYPES: ClassVar[Mapping[str, type[Network]]] = {
        "generator": Generator,
        "regressor": Regressor,
        "discriminator": Discriminator,
    }
    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        **NetworkMethod.STORED_KEYS,
        "std": "deviation",
        "noise_table": "table",
        "description_scale": "description_gain",
    }
    config: Config
    generator: Generator
    regressor: Regressor
    discriminator: Discriminator
    mean: Tensor
    std: Tensor
    noise_table: Tensor
    description_scale: Tensor

    @classmethod
    def fit(cls, data: FitData, config: Config) -> "Gdan":
        """Pretrain the conditional VAE, then train all networks together."""
        return run_training(GdanLearner, data, config)

    @property
    def rows_are_embeddings(self) -> bool:  # type: ignore[override]
        """False for the discriminator, which projects samples and descriptions differently."""
        return self.config.rule != "discriminator"

    @property
    def pair_dim(self) -> int:
        """The discriminator computes a hidden vector for each pair."""
        return self.config.hidden if self.config.rule == "discriminator" else 1

    def embed(self, features: Tensor) -> Tensor:
        """Return standardised features, their predicted descriptions or their projections."""
        standardized = (features - self.mean) / self.std
        if self.config.rule == "nearest":
            return standardized
        if self.config.rule == "regressor":
            return self.regressor(standardized)
        return self.discriminator.feature_layer(standardized)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return generated features, the scaled descriptions or their projections."""
        scaled = self.scaled(descriptions) * self.description_scale
        if self.config.rule == "nearest":
            conditions = self.generator.description_layer(scaled)
            return self.generator(conditions[:, None], self.noise_table)
        if self.config.rule == "regressor":
            return scaled
        return self.discriminator.description_layer(scaled)

    def score(
        self, embeddings: Tensor, bank: Tensor, class_indices: Tensor, seen: Tensor
    ) -> Tensor:
        """Return the discriminator's match scores, or else negative squared distances."""
        if self.config.rule == "discriminator":
            return self.discriminator.score_projections(embeddings[:, None], bank)
        return super().score(embeddings, bank, class_indices, seen)


class GdanLearner(Learner[Gdan, Config]):
    """Trains the conditional VAE and the regressor against the discriminator."""

    def __init__(self, data: FitData, config: Config) -> None:
        super().__init__(data, config)
        self.features = ((data.features - data.mean) / data.deviation).float()
        descriptions = base.scaled(data, config).float()
        # Descriptions must vary about as much as the noise does, or the generator ignores them.
        self.description_scale = config.noise**0.5 / descriptions.std(0).norm().clamp(min=1e-6)
        self.descriptions = descriptions * self.description_scale
        feature_dim = self.features.shape[1]
        description_dim = descriptions.shape[1]
        first_dim, second_dim = config.encoder_hidden

        self.encoder = LatentEncoder(
            first_layer=create_linear(feature_dim, first_dim),
            second_layer=create_linear(first_dim, second_dim),
            output_layer=create_linear(second_dim, 2 * config.noise),
        ).to(data.device)
        self.generator = Generator(
            description_layer=create_linear(description_dim, config.hidden),
            noise_layer=create_linear(config.noise, config.hidden, bias=False),
            output_layer=create_linear(config.hidden, feature_dim),
        ).to(data.device)
        self.regressor = Regressor(
            hidden_layer=create_linear(feature_dim, config.regressor_hidden),
            output_layer=create_linear(config.regressor_hidden, description_dim),
        ).to(data.device)
        self.discriminator = Discriminator(
            feature_layer=create_linear(feature_dim, config.hidden),
            description_layer=create_linear(description_dim, config.hidden, bias=False),
            output_layer=create_linear(config.hidden, 1),
        ).to(data.device)
        self.vae_optimizer = self.add_optimizer(
            [*self.encoder.parameters(), *self.generator.parameters()], config.rate
        )
        self.regressor_optimizer = self.add_optimizer(self.regressor.parameters(), config.rate)
        self.discriminator_optimizer = self.add_optimizer(
            self.discriminator.parameters(), config.critic_rate
        )

    def _sample_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return a batch's features, descriptions and labels."""
        indices = self.sample_batch_indices()
        labels = self.data.labels[indices]
        return self.features[indices], self.descriptions[labels], labels

    def _run_vae(self, features: Tensor, descriptions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the latent sample, the reconstructed features and the VAE's loss."""
        mean, log_variance = self.encoder(features)
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        fake = self.generator(self.generator.description_layer(descriptions), latent)
        reconstruction_loss = (features - fake).square().sum(1).mean() / 2
        return latent, fake, reconstruction_loss + compute_kl_divergence(mean, log_variance)

    def pretrain(self) -> None:
        """Train the conditional VAE alone for `pretraining` steps."""
        for _ in range(self.config.pretraining):
            features, descriptions, _ = self._sample_batch()
            with self.autocast():
                _, _, loss = self._run_vae(features, descriptions)
            step_optimizers(loss, self.vae_optimizer)

    def compute_discriminator_loss(
        self,
        features: Tensor,
        descriptions: Tensor,
        *,
        fake_features: Tensor,
        regressed_descriptions: Tensor,
        negative_descriptions: Tensor,
    ) -> Tensor:
        """Return the least-squares loss, with target 1 for real pairs and 0 for the other three."""
        # The four pairs have five distinct inputs, each of which is projected once.
        all_features = torch.cat([features, fake_features])
        all_descriptions = torch.cat([descriptions, regressed_descriptions, negative_descriptions])
        real, fake = self.discriminator.feature_layer(all_features).chunk(2)
        positive, regressed, negative = self.discriminator.description_layer(
            all_descriptions
        ).chunk(3)
        score = self.discriminator.score_projections
        losses = (
            (score(real, positive) - 1) ** 2
            + score(fake, positive) ** 2
            + _AUXILIARY_WEIGHT * score(real, regressed) ** 2
            + score(real, negative) ** 2
        )
        return losses.mean()

    def train_step(self) -> Tensor:
        """Update the discriminator, then the VAE and the regressor. Return the total loss."""
        features, descriptions, labels = self._sample_batch()
        negative_labels = sample_negative_labels(labels, len(self.descriptions))
        with self.autocast():
            # The discriminator's update changes neither output, so both losses share one pass.
            latent, fake, vae_loss = self._run_vae(features, descriptions)
            regressed = self.regressor(features)
            discriminator_loss = self.compute_discriminator_loss(
                features,
                descriptions,
                fake_features=fake.detach(),
                regressed_descriptions=regressed.detach(),
                negative_descriptions=self.descriptions[negative_labels],
            )
        discriminator_loss = step_optimizers(discriminator_loss, self.discriminator_optimizer)
        with self.autocast():
            cycled = self.generator(self.generator.description_layer(regressed), latent)
            cycle_loss = mse_loss(self.regressor(fake), descriptions) + mse_loss(cycled, features)
            fake_losses = (self.discriminator(fake, descriptions) - 1) ** 2
            regressed_losses = (self.discriminator(features, regressed) - 1) ** 2
            loss = vae_loss + (fake_losses + _AUXILIARY_WEIGHT * regressed_losses).mean()
            loss = loss + _AUXILIARY_WEIGHT * (cycle_loss + mse_loss(regressed, descriptions))
        loss = step_optimizers(loss, self.vae_optimizer, self.regressor_optimizer)
        return loss + discriminator_loss

    def create_method(self, config: Config) -> Gdan:
        """Return the network of `config.rule` and, for "nearest", the seen classes' rows."""
        data = self.data
        tensors: dict[str, Tensor]
        if config.rule == "regressor":
            tensors = self.regressor.state_dict(prefix="regressor.")
        elif config.rule == "discriminator":
            tensors = self.discriminator.state_dict(prefix="discriminator.")
        else:
            tensors = self.generator.state_dict(prefix="generator.")
            noise_shape = (config.generated, config.noise)
            tensors["noise_table"] = sample_fixed_noise(noise_shape, data.seed, self.features)
            tensors["seen_rows"], tensors["seen_class_indices"] = self._select_seen_rows(config)
        return Gdan.of(
            data,
            config,
            mean=data.mean,
            std=data.deviation,
            description_scale=self.description_scale,
            **tensors,
        )

    def _select_seen_rows(self, config: Config) -> tuple[Tensor, Tensor]:
        """Return the seen classes' bank rows and their class indices, computed once for a fold."""
        data = self.data
        return data.get_or_compute(
            ("gdan rows", config.seen_rows, config.keep_samples),
            lambda: select_representatives(
                self.features,
                data.labels,
                config.seen_rows,
                data.seed,
                keep_samples=config.keep_samples,
            ),
        )
