"""The report in a real browser, at desktop and phone widths."""

import shutil

import pytest
from people import people
from playwright.sync_api import sync_playwright

from karush import rates
from karush.estimators import ConstrainedClassifier, DIGLMClassifier, TableDensity
from karush.report import audit_report

MARKUP = "<img src=x onerror=document.title='run'>$\\frac$</td>"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def hostile(seed):
    frame = people(seed=seed).replace({"Female": MARKUP, "pilot": MARKUP}).rename(columns={"test": MARKUP})
    return frame.drop(columns="hired"), frame["hired"]


@pytest.fixture(scope="module", params=["classifier", "diglm", "density", "audit"])
def report(request):
    if request.param == "audit":
        frame, y = hostile(0)
        frame["month"] = frame.index % 3
        found = rates.audit("recall(by='sex') >= 0.3", y, y, groups=frame, positive="yes", period="month")
        return audit_report(found, MARKUP), "Certified"
    if request.param == "density":
        return TableDensity(hidden=(8, 8), steps=20).fit(hostile(0)[0]).report(hostile(1)[0]), "The detector's AUC"
    constrained = ConstrainedClassifier(subject_to=["recall(by='sex') >= 0.3"], positive="yes", steps=200, compare=True)
    estimator = constrained if request.param == "classifier" else DIGLMClassifier(layers=1, steps=100)
    heading = "The requirements hold, with 95% confidence" if request.param == "classifier" else "The model's accuracy"
    return estimator.fit(*hostile(0)).report(*hostile(1)), heading


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on the PATH")
def test_the_page_stands_alone_fits_the_screen_and_shows_markup_as_text(report, tmp_path):
    report[0].save(tmp_path / "report.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        for width in (1280, 360):
            page, requests = browser.new_page(viewport={"width": width, "height": 700}), []
            page.on("request", lambda request, seen=requests: seen.append(request.url))
            page.goto((tmp_path / "report.html").as_uri())
            assert page.inner_text("h1").startswith(report[1])
            assert page.locator("h1").bounding_box()["y"] < 100
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert MARKUP in page.inner_text("main")
            assert page.title().startswith("Karush report")
            widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
            assert len(widths) >= 2
            assert min(widths) > 0
            assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_a_notebook_gets_the_page_in_a_sandbox(report):
    shown = report[0]._repr_html_()
    assert shown.startswith("<iframe sandbox srcdoc=")
    assert shown.count("<") == 2
