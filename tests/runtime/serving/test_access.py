import pytest

from tests.support.serving import run_server


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "rebound.test:8000", "Origin": "http://rebound.test:8000"}, 403),
        ({"Host": "127.0.0.1.rebound.test"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "http://site.test"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_other_sites_are_refused_without_a_token(table_client, headers, expected_status):
    for reply in (table_client.post("/predict", [], headers), table_client.get("/info", headers)):
        assert reply.status == expected_status
        assert "Access-Control-Allow-Origin" not in reply.headers


def test_token_guards_all_but_health_checks_and_static_files(table_directory):
    with run_server(table_directory / "model.zsl", token="s3cret") as client:
        for value in ("", "s3cret", "Bearer", "Bearer s3cre", "Bearer s3crét", "Basic s3cret"):
            reply = client.post("/predict", [], {"Authorization": value})
            assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
        for path in ("/info", "/metrics", "/openapi.json", "/v2", "/v2/models/model"):
            assert client.get(path).status == 401
            headers = {"Authorization": "bearer s3cret", "Host": "zsl.test"}
            assert client.get(path, headers).status == 200
        for path in ("/", "/docs", "/health", "/v2/health/live", "/v2/health/ready"):
            assert client.get(path).status == 200
