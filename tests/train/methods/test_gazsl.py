"""The losses and updates of GAZSL."""

import pytest
import torch
from torch.nn.functional import cross_entropy, relu
from torch.testing import assert_close

from tests.support.training import create_fit_data
from zsl_train.methods import gazsl


@pytest.fixture
def learner(synthetic_data):
    return gazsl.GazslLearner(create_fit_data(synthetic_data), gazsl.Config(hidden=32))


def test_gradient_penalty_of_linear_critic_depends_on_its_norm():
    head_weight = torch.tensor([3.0, 4.0])
    penalty = gazsl.compute_gradient_penalty(torch.eye(2), head_weight, torch.ones(5, 2))
    assert penalty == pytest.approx(10 * (5 - 1) ** 2)


def test_critic_loss_and_gradient_match_double_backward(learner):
    hidden_layer = learner.critic.hidden_layer
    output_layer = learner.critic.output_layer
    real = learner.features[::20]
    labels = learner.data.labels[::20]
    fake = torch.randn_like(real)
    real_fractions = torch.rand(len(real), 1)

    def run_critic(features):
        return output_layer(relu(hidden_layer(features)))

    interpolated = (real_fractions * real + (1 - real_fractions) * fake).requires_grad_()
    (gradient,) = torch.autograd.grad(
        run_critic(interpolated)[:, 0].sum(), interpolated, create_graph=True
    )
    expected = (
        run_critic(fake)[:, 0].mean()
        - run_critic(real)[:, 0].mean()
        + 10 * ((gradient.norm(dim=1) - 1) ** 2).mean()
        + cross_entropy(run_critic(real)[:, 1:], labels)
        + cross_entropy(run_critic(fake)[:, 1:], labels)
    )
    actual = learner.compute_critic_loss(real, fake, labels, real_fractions)
    assert_close(actual, expected)
    parameters = list(learner.critic.parameters())
    assert_close(torch.autograd.grad(actual, parameters), torch.autograd.grad(expected, parameters))


def test_pivot_loss_has_finite_gradient_at_zero():
    class_means = torch.randn(3, 4)
    labels = torch.tensor([0, 0, 2])
    generated = class_means[labels].requires_grad_()
    loss = gazsl.compute_pivot_loss(generated, labels, class_means)
    loss.backward()
    assert loss < 1e-5
    assert generated.grad.isfinite().all()


def test_train_critic_changes_only_the_critic(learner):
    initial_state = {name: weight.clone() for name, weight in learner.state_dict().items()}
    learner.train_critic(learner.generator.project_descriptions(learner.descriptions))
    state = learner.state_dict()
    changed_names = [name for name in state if not state[name].equal(initial_state[name])]
    assert changed_names
    assert all(name.startswith("critic.") for name in changed_names)
