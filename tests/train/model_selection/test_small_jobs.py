"""γ of small jobs."""

import numpy as np
import pytest
import torch

from tests.support.synthetic import create_synthetic_data
from zsl_runtime.metrics import Margins
from zsl_train import train
from zsl_train.core.scoring import compute_class_scores

FIXED_SETTINGS = {"ridge": 0.03, "sharpness": 0.5, "handicap": 0.2, "between": 0.1}


@pytest.mark.parametrize("add_later", [False, True])
@pytest.mark.parametrize(("seen", "seed"), [(3, 0), (4, 0), (4, 1), (4, 2), (6, 0)])
def test_neither_side_is_shut_out(seen, seed, add_later):
    data = create_synthetic_data(seen=seen, unseen=2, seed=seed)
    later_classes = {name: data.classes[name] for name in data.unseen if add_later}
    classes = {name: row for name, row in data.classes.items() if name not in later_classes}
    run = train(data.train, classes, settings=FIXED_SETTINGS | {"shrinkage": 0.6})
    if add_later:
        run = run.add_classes(later_classes)
    bank = run.build_bank()
    features, names = data.test
    embeddings, _ = run.head.embed(torch.from_numpy(features))
    bank_inputs = map(torch.from_numpy, bank.graph_inputs.values())
    scores = compute_class_scores(run.head.method, embeddings, *bank_inputs)
    margins = Margins.from_scores(scores, np.array([bank.index[name] for name in names]), bank.seen)
    accuracies = margins.compute_accuracies(run.manifest.calibration.gamma)
    assert accuracies["seen"] > 45
    assert accuracies["unseen"] > accuracies["zsl"] / 4
