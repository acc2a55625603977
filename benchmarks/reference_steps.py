"""Unoptimised training steps of the generative methods, as baselines for `training_speed`.

Each runs eagerly in float32, with a learner's data, losses, layer sizes and batch size.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import Adam, Optimizer

from zsl_train.methods.gazsl import GazslLearner
from zsl_train.methods.gdan import GdanLearner


def _create_mlp(*dims: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers: list[nn.Module] = []
    for input_dim, output_dim in pairwise(dims):
        layers += [nn.Linear(input_dim, output_dim), activation()]
    return nn.Sequential(*layers[:-1])


def _step_optimizer(loss: Tensor, optimizer: Optimizer) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def _apply_to_pair(network: nn.Module, left: Tensor, right: Tensor) -> Tensor:
    return network(torch.cat([left, right], dim=1))


def _compute_wgan_critic_loss(
    critic: nn.Module, real: Tensor, fake: Tensor, labels: Tensor
) -> Tensor:
    real_fractions = torch.rand(len(labels), 1, device=labels.device)
    interpolated = fake.lerp(real, real_fractions).requires_grad_()
    (gradient,) = torch.autograd.grad(
        critic(interpolated)[:, 0].sum(), interpolated, create_graph=True
    )
    real_outputs = critic(real)
    fake_outputs = critic(fake)
    return (
        fake_outputs[:, 0].mean()
        - real_outputs[:, 0].mean()
        + 10 * ((gradient.norm(dim=1) - 1) ** 2).mean()
        + cross_entropy(real_outputs[:, 1:], labels)
        + cross_entropy(fake_outputs[:, 1:], labels)
    )


def create_gazsl_step(learner: GazslLearner) -> Callable[[], None]:
    """Return a GAZSL step whose gradient penalty takes a second backward pass."""
    config = learner.config
    device = learner.data.device
    all_features = learner.features.cpu()
    all_labels = learner.data.labels.cpu()
    feature_dim = all_features.shape[1]
    class_count, condition_dim = learner.descriptions.shape
    suppression: nn.Module = nn.Identity()
    if learner.generator.suppression_layer is not None:
        suppression = nn.Linear(condition_dim, config.reduced).to(device)
        condition_dim = config.reduced
    generator = _create_mlp(
        config.noise + condition_dim, config.hidden, feature_dim, activation=nn.LeakyReLU
    )
    generator.append(nn.Tanh()).to(device)
    critic = _create_mlp(feature_dim, config.hidden, 1 + class_count).to(device)
    generator_parameters = [*suppression.parameters(), *generator.parameters()]
    generator_optimizer = Adam(generator_parameters, config.rate, betas=(0.5, 0.9))
    critic_optimizer = Adam(critic.parameters(), config.rate, betas=(0.5, 0.9))

    def sample_batch() -> tuple[Tensor, Tensor, Tensor]:
        indices = torch.randint(len(all_features), (config.batch,))
        labels = all_labels[indices].to(device)
        noise = torch.randn(config.batch, config.noise, device=device)
        fake = _apply_to_pair(generator, noise, suppression(learner.descriptions[labels]))
        return all_features[indices].to(device), fake, labels

    def run_step() -> None:
        for _ in range(config.critic_steps):
            with torch.no_grad():
                real, fake, labels = sample_batch()
            _step_optimizer(_compute_wgan_critic_loss(critic, real, fake, labels), critic_optimizer)
        _, fake, labels = sample_batch()
        outputs = critic(fake)
        pivot_distance = sum(
            (fake[labels == label].mean(0) - learner.class_means[label]).norm()
            for label in labels.unique()
        )
        decay = sum(weight.square().sum() for weight in generator_parameters if weight.ndim == 2)
        loss = cross_entropy(outputs[:, 1:], labels) / 2 - outputs[:, 0].mean()
        loss = loss + config.pivot * pivot_distance / class_count + config.decay * decay
        if isinstance(suppression, nn.Linear):
            loss = loss + 1e-4 * suppression.weight.norm(dim=0).sum()
        _step_optimizer(loss, generator_optimizer)

    return run_step


def create_gdan_step(learner: GdanLearner) -> Callable[[], None]:
    """Return a GDAN step that runs each network again for each loss and each pair."""
    config = learner.config
    device = learner.data.device
    all_features = learner.features.cpu()
    all_labels = learner.data.labels.cpu()
    feature_dim = all_features.shape[1]
    class_count, description_dim = learner.descriptions.shape
    encoder = _create_mlp(feature_dim, *config.encoder_hidden, 2 * config.noise)
    encoder.insert(2, nn.Dropout(0.3)).to(device)
    generator = _create_mlp(description_dim + config.noise, config.hidden, feature_dim).to(device)
    regressor = _create_mlp(feature_dim, config.regressor_hidden, description_dim).to(device)
    discriminator = _create_mlp(feature_dim + description_dim, config.hidden, 1).to(device)
    optimizer = Adam(nn.ModuleList([encoder, generator, regressor]).parameters(), config.rate)
    discriminator_optimizer = Adam(discriminator.parameters(), config.critic_rate)

    def score_pair(features: Tensor, descriptions: Tensor) -> Tensor:
        return _apply_to_pair(discriminator, features, descriptions)

    def run_networks(features: Tensor, descriptions: Tensor) -> tuple[Tensor, ...]:
        mean, log_variance = encoder(features).chunk(2, dim=1)
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        fake = _apply_to_pair(generator, descriptions, latent)
        kl_divergences = (log_variance.exp() + mean**2 - 1 - log_variance).sum(1) / 2
        return latent, fake, regressor(features), kl_divergences

    def run_step() -> None:
        indices = torch.randint(len(all_features), (config.batch,))
        features = all_features[indices].to(device)
        labels = all_labels[indices].to(device)
        descriptions = learner.descriptions[labels]
        negative_labels = (labels + torch.randint_like(labels, 1, class_count)) % class_count
        with torch.no_grad():
            _, fake, regressed, _ = run_networks(features, descriptions)
        discriminator_losses = (
            (score_pair(features, descriptions) - 1) ** 2
            + score_pair(fake, descriptions) ** 2
            + 0.1 * score_pair(features, regressed) ** 2
            + score_pair(features, learner.descriptions[negative_labels]) ** 2
        )
        _step_optimizer(discriminator_losses.mean(), discriminator_optimizer)

        latent, fake, regressed, kl_divergences = run_networks(features, descriptions)
        loss = ((features - fake).square().sum(1) / 2 + kl_divergences).mean()
        fake_losses = (score_pair(fake, descriptions) - 1) ** 2
        regressed_losses = (score_pair(features, regressed) - 1) ** 2
        loss = loss + (fake_losses + 0.1 * regressed_losses).mean()
        cycled = _apply_to_pair(generator, regressed, latent)
        cycle_loss = mse_loss(regressor(fake), descriptions) + mse_loss(cycled, features)
        _step_optimizer(loss + 0.1 * (cycle_loss + mse_loss(regressed, descriptions)), optimizer)

    return run_step
