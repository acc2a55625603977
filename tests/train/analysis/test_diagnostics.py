from zsl_train.analysis.diagnostics import inspect_descriptions


def test_inspect_descriptions_names_sentinel_rows(synthetic_data):
    features, labels = synthetic_data.train
    features = features.copy()
    features[[4, 70]] = -9999
    (finding,) = inspect_descriptions((features, labels), synthetic_data.classes).findings
    assert finding.kind == "sentinel rows"
    assert "rows 5, 71" in finding.problem
