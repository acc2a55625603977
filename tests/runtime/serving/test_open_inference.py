import base64
import json
import struct

import numpy as np
import pytest

from tests.support.serving import assert_records_match

HEADER_LENGTH = "Inference-Header-Content-Length"


def create_tensor(datatype, shape, **fields):
    return {"name": "input", "datatype": datatype, "shape": shape, **fields}


def post_binary(client, model_name, datatype, shape, data, **fields):
    tensor = create_tensor(datatype, shape, parameters={"binary_data_size": len(data)})
    header = json.dumps({"inputs": [tensor], **fields}).encode()
    return client.post(
        f"/v2/models/{model_name}/infer", header + data, {HEADER_LENGTH: len(header)}
    )


def get_outputs(reply):
    return {output["name"]: output["data"] for output in reply.parse_json()["outputs"]}


def get_records(reply):
    return list(map(json.loads, get_outputs(reply)["record"]))


def test_metadata_matches_the_response(table_client, predictor, rows):
    metadata = table_client.get("/v2/models/model/versions/1").parse_json()
    assert metadata["inputs"] == [{"name": "features", "datatype": "FP32", "shape": [-1, 20]}]
    request = {
        "id": "7",
        "inputs": [create_tensor("FP32", [3, 20], data=[*rows[0], *rows[1], *[None] * 20])],
        "parameters": {"top_k": 2, "only": "class 01,class 02"},
    }
    reply = table_client.post("/v2/models/model/infer", request)
    assert reply.parse_json()["id"] == "7"
    outputs = get_outputs(reply)
    assert list(outputs) == [output["name"] for output in metadata["outputs"]]
    expected = predictor.predict_batch(
        [*rows[:2], [None] * 20], top_k=2, only=["class 01", "class 02"]
    )
    assert_records_match(get_records(reply), expected)
    assert outputs["nearest"] == [item.nearest or "" for item in expected]
    assert outputs["confidence"][2] is None
    assert "has 'model'" in table_client.get("/v2/models/other/ready").get_error(404)


def test_images_may_be_files_or_pixels(image_client, image_predictor, photos):
    files = [photos[0], b"not an image", photos[5]]
    expected = image_predictor.predict_batch(files)
    data = b"".join(struct.pack("<I", len(file)) + file for file in files)
    reply = post_binary(image_client, "cascade", "BYTES", [3], data)
    assert_records_match(get_records(reply), expected)
    texts = [[base64.b64encode(file).decode()] for file in files]
    request = {"inputs": [create_tensor("BYTES", [3, 1], data=texts)]}
    assert_records_match(
        get_records(image_client.post("/v2/models/cascade/infer", request)), expected
    )
    pixels = np.random.default_rng(0).integers(0, 256, (2, 30, 40, 3), np.uint8)
    reply = post_binary(image_client, "cascade", "UINT8", pixels.shape, pixels.tobytes())
    assert_records_match(get_records(reply), image_predictor.predict_many(pixels))


def test_binary_outputs_follow_the_json(table_client, predictor, rows):
    outputs = [
        {"name": "nearest"},
        {"name": "status", "parameters": {"binary_data": False}},
        {"name": "confidence"},
    ]
    fields = {"outputs": outputs, "parameters": {"binary_data_output": True}}
    reply = post_binary(
        table_client, "model", "FP64", [1, 20], np.array(rows[0]).tobytes(), **fields
    )
    header_length = int(reply.headers[HEADER_LENGTH])
    expected = predictor.predict(rows[0])
    nearest, status, _ = json.loads(reply.body[:header_length])["outputs"]
    assert (nearest["parameters"], status["data"]) == ({"binary_data_size": 12}, [expected.status])
    actual = struct.unpack("<I8sf", reply.body[header_length:])
    assert actual == (8, expected.nearest.encode(), pytest.approx(expected.confidence))


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "fields", "expected"),
    [
        ("FP32", [2, 20], bytes(80), {}, "not a FP32 tensor of shape [2, 20]"),
        ("FP32", [2**31, 2**31], bytes(80), {}, "not a FP32 tensor"),
        ("FP32", [4, 5], bytes(80), {}, "shape [-1, 20]"),
        ("FP32", [-1, 20], bytes(80), {}, "shape"),
        ("BOOL", [1, 20], bytes(20), {}, "datatype 'BOOL'"),
        ("BYTES", [1], b"\xff\0\0\0a", {}, "not a BYTES tensor"),
        ("BYTES", [2], bytes(4), {}, "not a BYTES tensor"),
        ("FP32", [1, 20], bytes(80), {"outputs": [{"name": "logits"}]}, "no output 'logits'"),
        ("FP32", [1, 20], bytes(80), {"parameters": {"topk": 2}}, "no parameter 'topk'"),
        ("FP32", [1, 20], bytes(80), {"inputs": []}, "inputs"),
    ],
    ids=lambda value: "data" if isinstance(value, bytes) else None,
)
def test_invalid_tensors_get_400(table_client, datatype, shape, data, fields, expected):
    reply = post_binary(table_client, "model", datatype, shape, data, **fields)
    assert expected in reply.get_error(400)


def test_invalid_json_data_gets_400(image_client):
    def get_error(tensor, headers=None):
        reply = image_client.post("/v2/models/cascade/infer", {"inputs": [tensor]}, headers)
        return reply.get_error(400)

    assert "base64" in get_error(create_tensor("BYTES", [1], data=["photo.jpg"]))
    assert "0 to 255" in get_error(create_tensor("UINT8", [1, 1, 1, 3], data=[0.5, 0, 0]))
    assert "RGB pixels" in get_error(create_tensor("FP32", [1, 1, 1, 3], data=[0, 0, 0]))
    assert "either data or" in get_error(create_tensor("BYTES", [1]))
    assert HEADER_LENGTH in get_error(create_tensor("BYTES", [1]), {HEADER_LENGTH: "999"})
