import json

from tests.support.commands import run_zsl


def test_bench_times_image_bundle_and_baselines(photo_directory):
    options = ["--against", photo_directory / "model.zsl", "--count", 10, "--json"]
    process = run_zsl("bench", photo_directory / "fast.zsl", photo_directory / "test", *options)
    metrics = json.loads(process.stdout)
    expected_loops = {"this bundle", "plain bundle", "stock onnxruntime, batch 1"}
    assert expected_loops <= set(metrics["ms_per_sample"])
    assert metrics["samples"] == 10
    assert metrics["latency_p99_ms"] >= metrics["latency_median_ms"] > 0


def test_bench_prints_table_for_row_bundle(table_directory):
    process = run_zsl("bench", "model.zsl", "samples.csv", "--count", 10, cwd=table_directory)
    *_, header, row = process.stdout.splitlines()
    assert header == "streaming    ms per sample  relative time"
    assert row.startswith("this bundle")
