import numpy as np
import torch

from tests.support.plant import PLANT_CLASSES, create_samples, simulate_plant
from zsl_train.core.scoring import build_bank_rows, compute_class_scores
from zsl_train.data.loading import build_dataset
from zsl_train.data.splits import Fold
from zsl_train.data.statistics import FitData
from zsl_train.methods.signature import Config, Signature


def compute_scores(dataset, unseen_names):
    """Fit without `unseen_names`, and return all rows' scores with the classes in their order."""
    unseen = np.array([dataset.names.index(name) for name in unseen_names])
    indices = np.flatnonzero(~np.isin(dataset.labels, unseen))
    fold = Fold(indices, indices[:0], np.setdiff1d(dataset.labels, unseen), unseen)
    data = FitData(dataset, fold)
    method = Signature.fit(data, Config())
    rows, owners = build_bank_rows(method, data.descriptions, data.unseen_descriptions)
    is_seen = owners < len(fold.seen_classes)
    scores = compute_class_scores(method, method.embed(dataset.features), rows, owners, is_seen)
    return scores[:, np.argsort(fold.classes)]


def test_signature_scores_do_not_depend_on_the_other_seen_classes():
    samples = create_samples(simulate_plant, PLANT_CLASSES, 60)
    samples.features[60:120] += 100 * samples.features[60:120] - 10_000  # "b" dwarfs the others
    dataset = build_dataset(samples, PLANT_CLASSES, device=torch.device("cpu"))
    with_outlier = compute_scores(dataset, ["bd", "ad"])
    without_outlier = compute_scores(dataset, ["bd", "ad", "b"])
    own_scores = [scores[:60, 0].mean() for scores in (with_outlier, without_outlier)]
    assert abs(own_scores[0] - own_scores[1]) < with_outlier[:60, 0].std()
    is_unseen = np.isin(dataset.labels, [7, 8])
    assert (7 + with_outlier[is_unseen, 7:9].argmax(1) == dataset.labels[is_unseen]).mean() > 0.9
