import io
import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from urllib.parse import urlencode

import jsonschema
import pytest
from PIL import Image

from tests.support.commands import run_zsl
from tests.support.serving import (
    GatedDecoder,
    assert_records_match,
    encode_multipart,
    format_request,
    run_server,
    wait_until,
)
from tests.support.synthetic import list_photos
from zsl_runtime import Predictor


def test_multipart_files_get_the_records_of_zsl_predict(
    image_client, cascade_path, tmp_path, photos
):
    first_page, second_page = (Image.open(io.BytesIO(photo)) for photo in photos[:2])
    first_page.save(tmp_path / "pages.tif", save_all=True, append_images=[second_page])
    (tmp_path / "caffè.jpg").write_bytes(photos[2])
    names = ["pages.tif", "caffè.jpg"]
    options = ["--json", "--top-k", 3, "--explain", "--device", "cpu"]
    lines = run_zsl("predict", cascade_path, *names, *options, cwd=tmp_path).stdout.splitlines()
    body, headers = encode_multipart(*((name, (tmp_path / name).read_bytes()) for name in names))
    records = image_client.post("/predict?top-k=3&explain", body, headers).parse_json()
    for record, expected in zip(records, map(json.loads, lines), strict=True):
        assert list(record) == list(expected)
        assert (record["input"], record["label"]) == (expected["input"], expected["label"])
        assert dict(record["top"]) == pytest.approx(dict(expected["top"]), abs=1e-4)


def test_concurrent_clients_get_their_own_records(image_client, image_predictor, photos):
    bodies = [*photos, photos[0][:300], b"not an image"] * 4
    with ThreadPoolExecutor(len(bodies)) as pool:
        records = [record for (record,) in pool.map(image_client.predict, bodies)]
    assert_records_match(records, image_predictor.predict_many(bodies))
    assert [record["status"] for record in records].count("error") == 8


def test_request_text_is_never_a_path_or_a_url(image_client, photo_directory):
    path = str(list_photos(photo_directory / "test")[0])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/photo.jpg"
        for text in (path, url):
            (record,) = image_client.predict(text)
            assert record["status"] == "error"
            (record,) = image_client.post("/predict", *encode_multipart((text, b""))).parse_json()
            assert record["status"] == "error"
            reply = image_client.post("/predict", *encode_multipart((None, text.encode())))
            assert "is text, not a file" in reply.get_error(400)
            reply = image_client.post("/predict", [text], {"Content-Type": "application/json"})
            assert "takes images" in reply.get_error(415)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_invalid_image_bodies_are_rejected(image_client, photos):
    body, headers = encode_multipart(("a.jpg", photos[0]), ("b.jpg", photos[1]))
    assert "truncated" in image_client.post("/predict", body[:-40], headers).get_error(400)
    assert "invalid" in image_client.post("/predict", photos[0], headers).get_error(400)
    assert "empty" in image_client.post("/predict").get_error(400)
    assert image_client.post("/predict", body, {"Content-Encoding": "gzip"}).status == 415
    assert image_client.post("/predict", *encode_multipart(*[("a", b"")] * 1025)).status == 413


def test_rows_may_be_arrays_or_objects(table_client, predictor, rows, synthetic_data):
    named_rows = [dict(zip(synthetic_data.columns[::-1], row[::-1], strict=True)) for row in rows]
    for body in (rows, named_rows, {"rows": rows}, b"\xef\xbb\xbf" + json.dumps(rows).encode()):
        records = table_client.predict(body)
        assert_records_match(records, predictor.predict_many(rows))
        assert [record["input"] for record in records] == list(map(str, range(len(rows))))
    for body in (rows[3], named_rows[3], [rows[3]]):
        assert table_client.predict(body) == [predictor.predict(rows[3]).to_dict()]
    assert table_client.predict([]) == []


def test_a_bad_row_fails_alone(table_client, predictor, rows):
    gaps = [None, math.nan, *rows[0][2:]]
    body = [rows[0], [1, 2], "text", None, {"\ud800": 1}, [[1]] * 20, gaps, rows[1]]
    records = table_client.predict(body)
    assert_records_match(records, predictor.predict_many(body))
    assert [record["status"] == "error" for record in records] == [0, 1, 1, 1, 1, 1, 0, 0]


def test_concurrent_single_rows_are_batched_but_independent(table_client, predictor, rows):
    # Repeats would be stuck sensors if they shared a monitor.
    bodies = [rows[0]] * 40 + [[1, 2], [None, *rows[1][1:]], *rows]
    requests = [format_request(json.dumps(body).encode()) for body in bodies]

    def count_merged_rows():
        read_metric = table_client.read_metric
        return read_metric("zsl_batch_size_sum") - read_metric("zsl_batch_size_count")

    def check_concurrent_requests():
        """Return whether any were merged, which depends on how the threads are scheduled."""
        initial_count = count_merged_rows()
        connections = [table_client.open_socket() for _ in bodies]
        for connection, request in zip(connections, requests, strict=True):
            connection.sendall(request)
        records = []
        for connection in connections:
            with connection, HTTPResponse(connection) as response:
                response.begin()
                records += json.load(response)
        assert_records_match(records, map(predictor.predict, bodies))
        return count_merged_rows() > initial_count

    wait_until(check_concurrent_requests)


@pytest.mark.parametrize(
    ("query", "thresholds", "options"),
    [
        (
            {"mode": "zsl", "top_k": 2, "explain": "true"},
            {},
            {"mode": "zsl", "top_k": 2, "explain": 1},
        ),
        ({"only": "class 01, class 30"}, {}, {"only": ["class 01", "class 30"]}),
        ({"only": ["class 01", "class 30"]}, {}, {"only": ["class 01", "class 30"]}),
        ({"min_confidence": 0.95, "gamma": 3}, {"min_confidence": 0.95, "gamma": 3}, {}),
        ({"reject-rate": 0.4}, {"reject_rate": 0.4}, {}),
    ],
)
def test_query_parameters_apply_to_one_request(
    table_client, table_directory, predictor, rows, query, thresholds, options
):
    expected = Predictor(table_directory / "model.zsl", **thresholds).predict_many(rows, **options)
    records = table_client.predict(rows, urlencode(query, doseq=True))
    assert_records_match(records, expected)
    default_records = table_client.predict(rows)
    assert_records_match(default_records, predictor.predict_many(rows))
    assert records != default_records


def test_keep_columns_repeats_fields(table_client, rows, synthetic_data):
    row = dict(zip(synthetic_data.columns, rows[0], strict=True)) | {"Time": 7, "label": "a"}
    (record,) = table_client.predict(row, "keep_columns=time,label")
    assert (record["time"], record["input_label"]) == (7, "a")


@pytest.mark.parametrize(
    ("query", "body", "expected"),
    [
        ("topk=2", "[]", "no parameter 'topk'"),
        ("top_k=0", "[]", "top_k"),
        ("mode=all", "[]", "mode"),
        ("only=class+0", "[]", "no class 'class 0'"),
        ("only=", "[]", "at least one class"),
        ("min_confidence=nan", "[]", "from 0 to 1"),
        ("", "a,b\n1,2", "not valid JSON"),
        ("", "7", "a list of rows"),
        pytest.param("", "[" * 200_000, "not valid JSON", id="nested"),
    ],
)
def test_invalid_requests_get_400(table_client, query, body, expected):
    assert expected in table_client.post(f"/predict?{query}", body).get_error(400)


def test_an_internal_error_is_logged_and_not_disclosed(cascade_path, photos, caplog):
    with run_server(cascade_path, GatedDecoder().create_predictor) as client:
        reply = client.post("/predict", *encode_multipart(("fail", photos[0])))
        assert "decoder" not in reply.get_error(500)
        assert client.predict(photos[0])[0]["status"] != "error"
    assert "the decoder has failed" in caplog.text


def test_metrics_count_requests_and_samples(table_client, rows):
    names = [
        'zsl_requests_total{code="200",handler="predict"}',
        'zsl_requests_total{code="404",handler="none"}',
        'zsl_request_duration_seconds_count{handler="predict"}',
        'zsl_samples_total{status="error"}',
    ]
    before = list(map(table_client.read_metric, names))
    table_client.predict([rows[0], [], []])
    assert table_client.get("/missing").get_error(404)
    after = list(map(table_client.read_metric, names))
    assert [new - old for old, new in zip(before, after, strict=True)] == [1, 1, 1, 2]
    assert b"missing" not in table_client.get("/metrics").body


def test_openapi_document_describes_the_responses(table_client, rows):
    document = table_client.get("/openapi.json").parse_json()
    operation = document["paths"]["/predict"]["post"]
    body = [rows[0], [None] * 20]
    records = table_client.predict(body, "top_k=2&explain=1")
    for value, part in [(body, operation["requestBody"]), (records, operation["responses"]["200"])]:
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})
    assert document["components"]["schemas"]["Record"]["properties"].keys() == records[0].keys()
    for path, methods in document["paths"].items():
        if "get" in methods:
            assert table_client.get(path.format(name="model")).status == 200
