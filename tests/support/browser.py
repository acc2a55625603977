"""The `browser` fixture, and checks of its pages."""

import shutil

import pytest

NAME_WITH_MARKUP = "<img src=x onerror=document.title='run'><b>"


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH")
    resolver_option = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[resolver_option]
        )


def assert_page_fits(page):
    """Check that the page fits a desktop's and a phone's viewport, and that its images load."""
    for width in (1400, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
