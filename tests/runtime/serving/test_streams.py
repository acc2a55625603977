import time

import numpy as np

from tests.support.plant import simulate_plant
from tests.support.serving import assert_records_match, run_server


def open_stream(client, query=""):
    return client.post(f"/streams?{query}").parse_json(201)["stream"]


def test_each_request_has_its_own_window(monitor_client, monitor_predictor):
    for name in ("bd", "normal"):
        rows = simulate_plant(name, 7, 0)
        records = monitor_client.predict(rows.tolist())
        assert_records_match(records, monitor_predictor.predict_many(rows))


def test_a_single_row_needs_a_stream_if_the_model_has_a_window(monitor_client):
    reply = monitor_client.post("/predict", simulate_plant("a", 1, 0).tolist())
    assert "window of 5 rows" in reply.get_error(400)


def test_interleaved_streams_keep_separate_state(monitor_client, monitor_predictor):
    runs = [simulate_plant("bd", 48, 0), simulate_plant("normal", 48, 1)]
    runs[1][5:, 6] = runs[1][5, 6]
    stream_ids = [open_stream(monitor_client, "top_k=2") for _ in runs]
    records = [[], []]
    parts = [np.split(rows, [1, 2, 3, 10, 30]) for rows in runs]
    for step in zip(*parts, strict=True):
        for index, rows in enumerate(step):
            records[index] += monitor_client.predict(rows.tolist(), f"stream={stream_ids[index]}")
    for actual, rows in zip(records, runs, strict=True):
        assert_records_match(actual, monitor_predictor.predict_many(rows, top_k=2))
    assert [actual[-1]["sensor_faults"] for actual in records] == [{}, {"s6": "stuck"}]
    assert records[0][-1]["input"] == "47"


def test_only_an_open_stream_takes_rows(monitor_client, image_client):
    stream_id = open_stream(monitor_client)
    reply = monitor_client.post(f"/predict?stream={stream_id}&top_k=2", [])
    assert "fixed by POST /streams" in reply.get_error(400)
    assert monitor_client.send_request("DELETE", f"/streams/{stream_id}").status == 204
    for name in (stream_id, "line-1"):
        assert "no open stream" in monitor_client.post(f"/predict?stream={name}", []).get_error(404)
    assert "needs no stream" in image_client.post("/streams").get_error(400)


def test_an_unused_stream_expires(monitor_directory):
    with run_server(monitor_directory / "model.zsl", stream_timeout=0.01) as client:
        stream_id = open_stream(client)
        time.sleep(0.02)
        assert client.post(f"/predict?stream={stream_id}", []).status == 404
        assert client.read_metric("zsl_open_streams") == 0
