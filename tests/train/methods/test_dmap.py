"""DMaP's prototype refinement, and its two diagnostics: pre-inspection and consistency."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.support.methods import sample_normal
from zsl_train.analysis import diagnostics
from zsl_train.methods import dmap

SEEN_ROWS = sample_normal(4, 9)
POINTS = sample_normal(11, 9, seed=1)


def test_prototype_refinement_with_all_points_gives_their_mean():
    expected = POINTS.mean(0).expand(len(SEEN_ROWS), -1)
    assert_close(dmap.compute_neighbor_means(SEEN_ROWS, POINTS, len(POINTS)), expected)


def test_row_space_basis_gives_projector():
    basis = diagnostics.compute_span_basis(SEEN_ROWS)
    projector = basis @ basis.T
    assert_close(projector @ projector, projector)
    assert_close(SEEN_ROWS @ projector, SEEN_ROWS)


def test_consistency_is_one_for_rotated_descriptions():
    rotation = torch.linalg.qr(sample_normal(9, 9, seed=2)).Q
    actual = diagnostics.compute_consistency(
        SEEN_ROWS @ rotation, SEEN_ROWS, POINTS @ rotation, POINTS
    )
    assert actual == pytest.approx(1)


def test_inspect_descriptions_reports_indistinguishable_classes(synthetic_data):
    first, second, third = synthetic_data.unseen[:3]
    classes = {
        name: description | {"wings": 0} for name, description in synthetic_data.classes.items()
    }
    classes[second] = classes[first] | {"wings": 1}
    classes["copy"] = classes[third]
    classes["outlier"] = dict.fromkeys(classes[first], 0) | {"wings": 1}
    result = diagnostics.inspect_descriptions(synthetic_data.train, classes)
    messages = " ".join(finding.problem for finding in result.findings)
    assert f"{third!r} and 'copy' have the same description" in messages
    assert "'outlier' is unlike any mix" in messages
    assert "same value of 'wings'" in messages
    assert (
        f"{first!r} and {second!r} differ only" in messages
        or f"{second!r} and {first!r} differ only" in messages
    )


def test_inspect_descriptions_accepts_consistent_descriptions(synthetic_data):
    result = diagnostics.inspect_descriptions(synthetic_data.train, synthetic_data.classes)
    assert not result.findings


def test_inspect_descriptions_reports_shuffled_descriptions(synthetic_data):
    descriptions = np.random.default_rng(0).permutation(list(synthetic_data.classes.values()))
    classes = dict(zip(synthetic_data.classes, descriptions, strict=True))
    result = diagnostics.inspect_descriptions(synthetic_data.train, classes)
    assert [finding.kind for finding in result.findings] == ["inconsistent"]
