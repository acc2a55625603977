import dataclasses
import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.plant import simulate_plant
from tests.support.serving import assert_records_match, run_server, wait_until
from zsl_runtime import Predictor
from zsl_runtime.serving.reloading import ModelReloader


def hash_file(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def save_and_wait(predictor, path, client):
    predictor.save(path)
    wait_until(lambda: client.get("/info").parse_json()["sha256"] == hash_file(path))


def test_reloads_under_load_lose_no_request(table_directory, tmp_path, rows):
    path = shutil.copy(table_directory / "model.zsl", tmp_path / "model.zsl")
    versions = [Predictor(path), Predictor(path)]
    versions[1].remove_classes(versions[1].predict(rows[0]).nearest)
    expected = {}
    for predictor in versions:
        predictor.save(path)
        expected[hash_file(path)] = predictor.predict_batch(rows[:2])
    is_finished = threading.Event()

    def run_client():
        hashes = set()
        while not is_finished.wait(0.005):
            reply = client.post("/predict", rows[:2])
            hashes.add(reply.headers["Zsl-Model-Sha256"])
            assert_records_match(reply.parse_json(), expected[reply.headers["Zsl-Model-Sha256"]])
        return hashes

    with run_server(path, reload_interval=0.01) as client, ThreadPoolExecutor() as pool:
        futures = [pool.submit(run_client) for _ in range(3)]
        try:
            for predictor in versions * 10:
                save_and_wait(predictor, path, client)
        finally:
            is_finished.set()
        assert set().union(*(future.result() for future in futures)) == expected.keys()
        wait_until(lambda: client.read_metric('zsl_reloads_total{result="success"}') == 20)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("truncated", "damaged"),
        ("missing", "No such file"),
        ("wrong graph", "score.onnx"),
        ("other columns", "the clients send"),
    ],
)
def test_a_bad_bundle_is_reported_once_and_not_used(
    predictor, monitor_directory, tmp_path, caplog, fault, expected
):
    path = tmp_path / "model.zsl"
    predictor.save(path)
    reloader = ModelReloader(path, Predictor)
    model = reloader.model
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:5000])
    elif fault == "missing":
        path.unlink()
    elif fault == "wrong graph":  # it passes every check but running it
        files = predictor.bundle.files
        files = files | {"score.onnx": files["entry.onnx"]}
        dataclasses.replace(predictor.bundle, files=files).save(path)
    else:
        shutil.copy(monitor_directory / "model.zsl", path)
    assert [reloader.reload_if_changed(), reloader.reload_if_changed()] == [False, None]
    assert reloader.model is model
    assert expected in caplog.text
    predictor.save(path)
    assert reloader.reload_if_changed()


def test_a_stream_keeps_its_window_unless_the_monitor_changes(monitor_directory, tmp_path):
    path = shutil.copy(monitor_directory / "model.zsl", tmp_path / "model.zsl")
    predictor = Predictor(path)
    rows = simulate_plant("bd", 8, 0)
    with run_server(path, reload_interval=0.01) as client:
        query = f"stream={client.post('/streams').parse_json(201)['stream']}"
        client.predict(rows[:4].tolist(), query)
        predictor.remove_classes("bd")
        save_and_wait(predictor, path, client)
        expected = list(predictor.predict_many(rows))[4:6]
        assert_records_match(client.predict(rows[4:6].tolist(), query), expected)
        predictor.calibrate(
            simulate_plant("normal", 300, 9), ["normal"] * 300, false_alarm_rate=0.1
        )
        save_and_wait(predictor, path, client)
        records = client.predict(rows[6:].tolist(), query)
        assert_records_match(records, predictor.predict_many(rows[6:]))
