"""The scikit-learn estimator."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.support.synthetic import create_synthetic_data
from zsl_train import ZeroShotClassifier


@pytest.mark.parametrize("shape", [{"seen": 3, "unseen": 1}, {"unseen": 0}, {"count": 2}], ids=str)
@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame], ids=["features", "table"])
def test_estimator_fits_small_dataset(shape, convert):
    data = create_synthetic_data(**shape, noise=0.3)
    features, labels = data.train
    estimator = ZeroShotClassifier(data.classes, mode="seen").fit(convert(features), labels)
    features, labels = data.test
    is_seen = ~np.isin(labels, data.unseen)
    assert estimator.score(convert(features[is_seen]), labels[is_seen]) > 0.9


def test_estimator_tolerates_1000_to_1_imbalance():
    data = create_synthetic_data(count=3000)
    features, labels = data.train
    mask = (labels == "class 00") | (np.arange(len(labels)) % 1000 == 0)
    estimator = ZeroShotClassifier(data.classes).fit(features[mask], labels[mask])
    features, labels = data.test
    assert estimator.score(features[::50], labels[::50]) > 0.7


def test_estimator_works_in_cloned_pipeline_with_integer_labels(synthetic_data):
    classes = {str(index): values for index, values in enumerate(synthetic_data.classes.values())}
    train_features, train_names = synthetic_data.train
    test_features, test_names = synthetic_data.test
    train_labels = np.array([int(name[-2:]) for name in train_names])
    test_labels = np.array([int(name[-2:]) for name in test_names])
    pipeline = clone(make_pipeline(StandardScaler(), ZeroShotClassifier(classes, method="ridge")))
    predictions = pipeline.fit(train_features, train_labels).predict(test_features)
    probabilities = pipeline.predict_proba(test_features)
    assert (predictions == test_labels)[test_labels >= 26].mean() > 0.5
    assert (pipeline.classes_[probabilities.argmax(axis=1)] == predictions).all()
    assert probabilities.sum(axis=1) == pytest.approx(1)
