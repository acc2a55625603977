import json

import pytest

from tests.support.commands import run_zsl


def test_evaluate_overrides_stored_gamma(table_directory):
    model_path = table_directory / "model.zsl"

    def get_metrics(*options):
        process = run_zsl(
            "evaluate", model_path, table_directory / "samples.csv", "--json", *options
        )
        return json.loads(process.stdout)

    stored_gamma = json.loads(run_zsl("info", model_path, "--json").stdout)["gamma"]
    default_metrics = get_metrics()
    assert {"zsl", "unseen", "seen", "h", "ausuc"} <= set(default_metrics)
    assert get_metrics("--gamma", stored_gamma) == default_metrics
    high_gamma_metrics = get_metrics("--gamma", stored_gamma + 5)
    assert high_gamma_metrics["seen"] == 0
    assert high_gamma_metrics["unseen"] == pytest.approx(default_metrics["zsl"])
