"""Few-shot examples, adaptation and explanations, on models that the tests train."""

import numpy as np
import pytest

from tests.support.synthetic import create_synthetic_data
from zsl_export import export
from zsl_runtime import InputError, Predictor, evaluate
from zsl_runtime.classes.adaptation import adapt_classes
from zsl_runtime.inference.explanation import Explainer, find_differing_terms
from zsl_runtime.readers.datasets import Samples
from zsl_train import train
from zsl_train.analysis.transduction import adapt_by_dmap, adapt_by_hypergraph


@pytest.fixture(scope="module")
def noisy_data():
    """A data set whose unseen accuracy is low enough to improve."""
    return create_synthetic_data(
        seen=30, unseen=8, attributes=14, feature_dim=40, count=40, noise=2.6, class_noise=1.8
    )


@pytest.fixture(scope="module")
def bundle_path(noisy_data, tmp_path_factory):
    run = train(noisy_data.train, noisy_data.classes)
    return export(run, tmp_path_factory.mktemp("noisy") / "model.zsl").path


def measure_test_h(predictor, data, indices=slice(None)):
    rows, labels = data.test
    return evaluate(predictor, Samples.from_arrays(rows[indices], labels[indices])).to_dict()["h"]


def test_softmax_gate_refuses_class_changes(synthetic_data, tmp_path):
    run = train(synthetic_data.train, synthetic_data.classes, settings={"gate": "softmax"})
    predictor = Predictor(export(run, tmp_path / "model.zsl").path)
    assert 0 < predictor.info()["gamma"] < 1
    assert measure_test_h(predictor, synthetic_data) > 80
    with pytest.raises(InputError, match="softmax"):
        predictor.remove_classes("class 00")


def test_add_class_refuses_named_attributes_for_vector_model(synthetic_data, tmp_path):
    vectors = {name: list(values.values()) for name, values in synthetic_data.classes.items()}
    predictor = Predictor(export(train(synthetic_data.train, vectors), tmp_path / "model.zsl").path)
    with pytest.raises(InputError, match="needs a vector"):
        predictor.add_class("new", synthetic_data.classes["class 00"])


def test_examples_improve_h_and_accumulate(noisy_data, bundle_path, tmp_path):
    is_held_out = np.arange(len(noisy_data.test[1])) % 40 >= 5
    batch_predictor = Predictor(bundle_path)
    incremental_predictor = Predictor(bundle_path)
    initial_h = measure_test_h(batch_predictor, noisy_data, is_held_out)
    for name in noisy_data.unseen:
        batch_predictor.add_class(name, examples=noisy_data.get_test_rows(name)[:5])
        incremental_predictor.add_class(name, examples=noisy_data.get_test_rows(name)[:1])
    assert incremental_predictor.info()["holds_samples"]
    assert not batch_predictor.info()["holds_samples"]
    incremental_predictor.save(tmp_path / "one-shot.zsl")
    incremental_predictor = Predictor(tmp_path / "one-shot.zsl")
    incremental_predictor.add_examples(
        np.vstack([noisy_data.get_test_rows(name)[1:5] for name in noisy_data.unseen]),
        np.repeat(noisy_data.unseen, 4),
    )
    assert measure_test_h(batch_predictor, noisy_data, is_held_out) > initial_h + 5
    expected_rows = batch_predictor.bundle.bank.graph_inputs["bank"]
    actual_rows = incremental_predictor.bundle.bank.graph_inputs["bank"]
    assert actual_rows == pytest.approx(expected_rows, abs=1e-5)


def test_add_class_accepts_examples_without_description(noisy_data, bundle_path):
    predictor = Predictor(bundle_path)
    name = noisy_data.unseen[0]
    rows = noisy_data.get_test_rows(name)
    predictor.remove_classes(name)
    predictor.add_class("new", examples=rows[:8])
    predictions = predictor.predict_many(rows[8:])
    assert np.mean([prediction.label == "new" for prediction in predictions]) > 0.8


@pytest.mark.parametrize("method", [adapt_classes, adapt_by_dmap, adapt_by_hypergraph])
def test_adaptation_improves_h_and_marks_bundle_transductive(noisy_data, bundle_path, method):
    predictor = Predictor(bundle_path)
    initial_h = measure_test_h(predictor, noisy_data)
    pool = predictor.embed(predictor.batch_samples(noisy_data.test[0]), strict=True)
    predictor.adapt_to(pool, method)
    metrics = evaluate(predictor, Samples.from_arrays(*noisy_data.test)).to_dict()
    assert metrics["h"] > initial_h + 2
    assert metrics["transductive"]


def test_adaptation_refit_lowers_confidence_of_wrong_unseen_answers(noisy_data, bundle_path):
    rows, labels = noisy_data.test
    predictor = Predictor(bundle_path)
    initial_calibration = predictor.bundle.manifest.calibration
    predictor.adapt(rows)
    without_refit = Predictor(predictor.bundle.replace_manifest(calibration=initial_calibration))
    predictions = predictor.predict_batch(rows)
    nearest = np.array(predictor.classes)[predictions.nearest]
    is_wrong_unseen = (nearest != labels) & np.isin(nearest, noisy_data.unseen)
    inflated_confidence = without_refit.predict_batch(rows).confidence[is_wrong_unseen].mean()
    assert predictions.confidence[is_wrong_unseen].mean() < inflated_confidence - 0.02
    metrics = evaluate(predictor, Samples.from_arrays(rows, labels)).to_dict()
    assert metrics["calibration_error"] < 0.08


def test_novelty_does_not_depend_on_gamma(noisy_data, bundle_path):
    rows = noisy_data.test[0]
    predictor = Predictor(bundle_path)
    expected = predictor.predict_batch(rows)
    actual = Predictor(bundle_path, gamma=predictor.info()["gamma"] + 0.3).predict_batch(rows)
    assert (actual.nearest != expected.nearest).mean() > 0.1
    assert actual.novelty == pytest.approx(expected.novelty, abs=1e-3)


def test_removing_classes_keeps_rejection_rate_of_seen_samples(noisy_data, bundle_path):
    predictor = Predictor(bundle_path, reject_rate=0.1)
    initial_threshold = predictor.info()["novelty_threshold"]
    predictor.remove_classes(noisy_data.unseen)
    metrics = evaluate(predictor, Samples.from_arrays(*noisy_data.test)).to_dict()
    assert predictor.info()["novelty_threshold"] > initial_threshold
    assert metrics["rejected_seen"] < 13
    assert metrics["rejected_unlisted"] > 3 * metrics["rejected_seen"]


def test_adapt_changes_only_classes_present_in_pool(noisy_data, bundle_path):
    rows, labels = noisy_data.test
    noise = np.random.default_rng(0).normal(0, 9, (500, 40))
    seen_rows = rows[~np.isin(labels, noisy_data.unseen)]
    assert Predictor(bundle_path).adapt(np.vstack([seen_rows, noise])) == []
    present_names = noisy_data.unseen[:6]
    pool = np.vstack([seen_rows, *map(noisy_data.get_test_rows, present_names)])
    changed_names = Predictor(bundle_path).adapt(pool)
    assert len(changed_names) >= 2
    assert set(changed_names) <= set(present_names)


def test_explained_terms_affect_margin_more_than_random_terms(noisy_data, bundle_path):
    predictor = Predictor(bundle_path)
    head = predictor.pipeline.head
    bank = predictor.pipeline.bank
    sources = predictor.pipeline.manifest.sources
    explainer = Explainer(head, sources, bank)
    random = np.random.default_rng(0)
    is_larger_drop = []
    for row in noisy_data.test[0][::25]:
        prediction = predictor.predict(row, mode="zsl", top_k=2, explain=True)
        class_pair = [bank.index[name] for name, _ in prediction.top]
        explained_terms = [
            explainer.term_names.index(label.split(" ", 1)[1])
            for label, _ in prediction.explanation[:2]
        ]
        terms = find_differing_terms(sources, *(bank.classes[index] for index in class_pair))
        other_terms = [term for term in terms if term not in explained_terms]
        ablations = [[], explained_terms, random.permutation(other_terms)[:2].tolist()]
        embeddings, _ = head.embed(row[None])
        (margins,) = explainer.compute_margins(embeddings, class_pair, ablations)
        explained_drop, random_drop = margins[0] - margins[1:]
        is_larger_drop.append(explained_drop > random_drop)
    assert np.mean(is_larger_drop) > 0.9
