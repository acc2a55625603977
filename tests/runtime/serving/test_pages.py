"""The pages of the server, in Chromium."""

import json

from tests.support.browser import NAME_WITH_MARKUP, assert_page_fits
from tests.support.serving import run_server
from zsl_runtime import Predictor

DROP_FILE = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


def test_pages_rank_a_dropped_photo_and_list_the_api(browser, photo_directory, photos, tmp_path):
    predictor = Predictor(photo_directory / "fast.zsl")
    predictor.remove_classes(predictor.classes[3:])
    predictor.add_class(NAME_WITH_MARKUP, {"red": 0, "green": 0, "blue": 0.1})
    predictor.save(tmp_path / "model.zsl")
    expected = predictor.predict(photos[0], top_k=5)
    assert NAME_WITH_MARKUP in dict(expected.top)
    requested_urls = []
    with run_server(tmp_path / "model.zsl", token="s3cret") as client, browser.new_page() as page:
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(client.url)
        for token, selector in [("wrong", "#error"), ("s3cret", "#drop-zone")]:
            page.fill("#token", token)
            page.press("#token", "Enter")
            page.locator(selector).wait_for()
        page.evaluate(DROP_FILE, [NAME_WITH_MARKUP, list(photos[0])])
        assert page.inner_text("#results h2") == (expected.label or "Unknown")
        assert page.locator(".class-name").all_inner_texts() == list(dict(expected.top))
        assert page.inner_text(".probability") == f"{expected.top[0][1]:.1%}"
        assert page.locator("#results img").count() == 1
        assert_page_fits(page)
        page.set_input_files("#files", {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": b"a"})
        assert page.inner_text("#results .error") == predictor.predict(b"a").error

        page.click("text=API documentation")
        assert "top_k" in page.inner_text("details[open]")
        assert "POST /v2/models/{name}/infer" in page.inner_text("main")
        assert_page_fits(page)
    assert all(url.removeprefix("blob:").startswith(f"{client.url}/") for url in requested_urls)


def test_page_labels_rows_but_another_origin_cannot(
    browser, table_client, monitor_client, predictor, rows
):
    with browser.new_page() as page:
        page.goto(table_client.url)
        page.fill("#rows", json.dumps(rows[0]))
        page.click("text=Predict")
        assert page.inner_text(".class-name") == predictor.predict(rows[0]).nearest

        page.goto(f"{monitor_client.url}/health")  # another origin, without a security policy
        with page.expect_response(f"{table_client.url}/predict") as response_info:
            page.evaluate(
                "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '[]'}).catch(() => {})",
                f"{table_client.url}/predict",
            )
        assert response_info.value.status == 403
