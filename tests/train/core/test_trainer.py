"""The training loop: resuming, early stopping and divergence."""

from dataclasses import replace

import pytest
from torch.testing import assert_close

from tests.support.training import create_fit_data
from zsl_runtime import ZslError
from zsl_train import train
from zsl_train.core import trainer
from zsl_train.core.trainer import create_step_function
from zsl_train.methods import relation


@pytest.mark.parametrize("method", ["gazsl", "gdan", "relation"])
@pytest.mark.parametrize("interrupt_step", [25, 45], ids=["validation", "final-fit"])
def test_interrupted_training_resumes_to_same_result(
    synthetic_data, monkeypatch, method, interrupt_step
):
    settings = {
        "steps": 40,
        "validate_every": 10,
        "halve_every": 15,
        "checkpoint_seconds": 0,
        "folds": 1,
        "hidden": 32,
    }
    if method == "gdan":
        settings["pretraining"] = 5

    def train_and_count_steps(max_step_count=None):
        step_count = 0

        def create_counting_step_function(learner):
            run_step = create_step_function(learner)

            def run_counted_step():
                nonlocal step_count
                if step_count == max_step_count:
                    raise KeyboardInterrupt
                step_count += 1
                return run_step()

            return run_counted_step

        monkeypatch.setattr(trainer, "create_step_function", create_counting_step_function)
        run = train(synthetic_data.train, synthetic_data.classes, method=method, settings=settings)
        return run.head.state_dict(), step_count

    expected, total_step_count = train_and_count_steps()
    with pytest.raises(KeyboardInterrupt):
        train_and_count_steps(interrupt_step)
    actual, resumed_step_count = train_and_count_steps()
    steps_since_checkpoint = interrupt_step % settings["validate_every"]
    assert resumed_step_count == total_step_count - interrupt_step + steps_since_checkpoint
    assert_close(actual, expected, atol=0, rtol=0)


def test_early_stopping_restores_best_weights(synthetic_data):
    fit_data = create_fit_data(synthetic_data)
    metrics = iter([1, 3, 2, 2])
    config = relation.Config(steps=100, validate_every=2, patience=2, hidden=8)
    actual = relation.Relation.fit(replace(fit_data, validation_fn=lambda _: next(metrics)), config)
    assert actual.config.steps == 4
    assert next(metrics, None) is None
    expected = relation.Relation.fit(fit_data, actual.config)
    assert_close(actual.state_dict(), expected.state_dict())


def test_divergence_raises_error_that_suggests_lower_rate(synthetic_data):
    settings = {"rate": 1e9, "steps": 5, "pretraining": 20}
    with pytest.raises(ZslError, match="diverged.*lower rate"):
        train(synthetic_data.train, synthetic_data.classes, method="gdan", settings=settings)


def test_training_continues_without_writable_cache(synthetic_data, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ZSL_CACHE", str(tmp_path / "file"))
    settings = {"steps": 2, "hidden": 8, "folds": 1}
    train(synthetic_data.train, synthetic_data.classes, method="relation", settings=settings)
    assert caplog.text.count("ZSL_CACHE") == 1
