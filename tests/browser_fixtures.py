"""Real Chromium, for the report and the site."""

import importlib.resources
import shutil
import zipfile

import pytest

# Chromium's own traffic, which is not the page's.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


SCREENS = {"desktop": {"width": 1280, "height": 720}, "phone": {"width": 360, "height": 640}}


@pytest.fixture
def screen():
    return SCREENS["desktop"]


on_each_screen = pytest.mark.parametrize("screen", SCREENS.values(), ids=SCREENS)


def assert_usable(page):
    """Nothing is wider than the screen, and axe finds nothing serious in either colour scheme."""
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("panel.scrollWidth <= panel.clientWidth")
    page.evaluate((importlib.resources.files("axe_playwright_python") / "axe.min.js").read_text())
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        found = page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")[
            "violations"
        ]
        serious = [one for one in found if one["impact"] in ("serious", "critical")]
        assert [(one["id"], one["nodes"][0]["html"]) for one in serious] == []


def download_reproduction(page, finding, folder):
    """Take what the page offers into an empty folder, and return the script's path."""
    page.goto(f"{page.url.partition('#')[0]}#finding={finding['id']}")
    with page.expect_download() as offered:
        page.get_by_role("dialog").get_by_role("button", name="Download").last.click()
    offered.value.save_as(file := folder / offered.value.suggested_filename)
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as archive:
            archive.extractall(folder)
    return folder / page.get_by_role("dialog").locator(".block pre").last.inner_text().split()[-1]


@pytest.fixture
def visit(browser, screen):
    permissions = ["clipboard-read", "clipboard-write"]
    context = browser.new_context(permissions=permissions, viewport=screen)
    trouble = []

    def open_page(address):
        page = context.new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("dialog", trouble.append)
        page.on("request", lambda r: r.is_navigation_request() or trouble.append(r.url))
        page.goto(address if isinstance(address, str) else (address / "results.html").as_uri())
        return page

    yield open_page
    context.close()
    assert trouble == []
