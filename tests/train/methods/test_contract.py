"""What every method must do, with each of its variants and gates."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.support.methods import VARIANTS, fit_variant
from zsl_export import export
from zsl_runtime import Predictor, evaluate
from zsl_runtime.readers.datasets import Samples
from zsl_train import Run
from zsl_train.core.scoring import compute_class_scores


def compute_torch_scores(run, features):
    embeddings, _ = run.head.embed(torch.from_numpy(features))
    rows, class_indices, seen = map(torch.from_numpy, run.build_bank().graph_inputs.values())
    return compute_class_scores(run.head.method, embeddings, rows, class_indices, seen)


def format_test_id(parameter):
    return "-".join(map(str, parameter.values())) if isinstance(parameter, dict) else parameter


@pytest.mark.parametrize(("method", "variant"), VARIANTS, ids=format_test_id)
def test_method_satisfies_contract(synthetic_data, tmp_path, method, variant):
    run = fit_variant(synthetic_data, method, variant)
    features, labels = synthetic_data.test
    scores = compute_torch_scores(run, features)
    assert scores.shape == (len(features), len(synthetic_data.classes))

    # The same seed gives the same model, and reordering the classes only reorders the scores.
    reversed_classes = dict(reversed(synthetic_data.classes.items()))
    reversed_run = fit_variant(synthetic_data, method, variant, classes=reversed_classes)
    reversed_scores = compute_torch_scores(reversed_run, features)
    assert_close(reversed_scores[:, ::-1].copy(), scores, atol=0, rtol=0)
    assert reversed_run.manifest.calibration == run.manifest.calibration

    # Saved, loaded and exported, it still computes what PyTorch does.
    run.save(tmp_path / "run")
    assert_close(compute_torch_scores(Run.load(tmp_path / "run"), features), scores, atol=0, rtol=0)
    predictor = Predictor(export(tmp_path / "run", tmp_path / "model.zsl").path)
    pipeline = predictor.pipeline
    embeddings, _ = pipeline.head.embed(features)
    errors = np.abs(pipeline.head.score(embeddings, pipeline.bank) - scores).max(axis=1)
    assert (errors < 1e-3 * np.ptp(scores)).mean() > 0.99

    metrics = evaluate(predictor, Samples.from_arrays(features, labels)).to_dict()
    chance_accuracy = 100 / len(synthetic_data.unseen)
    assert metrics["zsl"] > 2 * chance_accuracy
    assert metrics["h"] > 10

    # A class that the runtime adds is the class that training would have made.
    expected_classes = predictor.predict_batch(features).nearest
    class_name = synthetic_data.unseen[-1]
    predictor.remove_classes(class_name)
    predictor.add_class(class_name, synthetic_data.classes[class_name])
    assert (predictor.predict_batch(features).nearest == expected_classes).mean() > 0.99

    predictor.add_class("by example", examples=synthetic_data.get_test_rows(class_name))
    assert predictor.predict(features[0], top_k=3, explain=True).status != "error"
