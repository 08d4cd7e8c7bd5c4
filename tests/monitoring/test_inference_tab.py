"""The Inference tab in a real browser."""

import re

import numpy as np
import pytest
from selenium.webdriver import Keys

from tests.models import MODELS, REJECTS, add_model
from tests.monitoring.browser import open_browser
from tests.monitoring.web import form_token, visitor
from tests.site import Site
from tests.waiting import eventually
from tritonq_workers.devstack.services import Flower, Worker

MARKUP = "<img src=x onerror=alert(1)>"
DOUBLE = '[data-model="double"]'
LOADED = "return document.readyState === 'complete'"


class Tab:
    """Looks up elements anew each time, in one step, because the pages replace them as they refresh."""

    def __init__(self, browser, url):
        self.browser, self.url = browser, url

    def open(self, path):
        self.browser.get(self.url + path)

    def all(self, selector, field="innerText"):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each[arguments[1]])"
        # Firefox answers None if the page is left while the script runs.
        return self.browser.execute_script(script, selector, field) or []

    def text(self, selector):
        return " ".join(self.all(selector)).strip()

    def metric(self, card, name):
        return self.text(f"{card} [data-show={name}]")

    def click(self, selector):
        eventually(lambda: self.all(selector) and self.browser.execute_script(LOADED))
        self.browser.execute_script("document.querySelector(arguments[0]).click()", selector)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("tab"), None, None) as site:
        site.redis = site.own_redis(persistent=True)
        add_model(site.repository, MARKUP, MODELS["quadruple"])
        site.triton = site.own_triton("double")
        env = site.env()
        flower = Flower(env, site.folder, args=["--url-prefix=/ops/"])
        site.server, *_ = site.start(flower, Worker(env, site.folder), Worker(env, site.folder))
        yield site


@pytest.fixture(scope="module")
def client(site):
    return site.client()


@pytest.fixture(scope="module")
def tab(site):
    with open_browser() as browser:
        browser.set_window_size(1280, 900)
        yield Tab(browser, site.server.url + "/ops")


def test_the_metrics_follow_the_load_and_match_the_jobs(site, client, tab):
    tab.open("/workers")
    tab.click('.app-nav a[href$="/inference"]')
    eventually(lambda: "double" in tab.text("#idle"))
    assert tab.text(".app-nav a.active") == "Inference"

    jobs = client.submit_many("double", [np.ones((3, 4), "float32")] * 400)
    jobs += [client.submit("double", np.ones((20_000, 4), "float32")), client.submit("double", [[REJECTS]])]
    client.results(jobs, return_exceptions=True)
    held = client.submit("double", [[1.0]] * 5, parameters={"sleep": 60})
    eventually(lambda: tab.metric(DOUBLE, "backlog_rows") == "5 rows")
    expected = {"backlog": "1 job", "succeeded": "401", "succeeded_total": "401", "failed": "1"}
    assert {name: tab.metric(DOUBLE, name) for name in expected} == expected
    assert "21,200 rows in all" in tab.metric(DOUBLE, "subtitle")
    assert 21_200 / 66 < float(tab.metric("#summary", "rows")) < 21_200 / 59
    for name in ("wait_p50", "wait_p95", "run_p50", "run_p95", "chunk_fill"):
        assert re.fullmatch(r"[\d.]+( ms| s|%)", tab.metric(DOUBLE, name))
    assert all(tab.all(f"{DOUBLE} rect.{series}", "tagName") for series in ("rows", "succeeded", "failed"))
    servers = ["2 workers", "consuming", f"Triton {site.triton.url}", "2 models ready"]
    assert tab.all("#servers [data-show]") == servers
    held.cancel()

    tab.click('#ranges [value="60"]')
    eventually(lambda: "in 60 min" in tab.metric(DOUBLE, "range"))
    assert tab.metric(DOUBLE, "succeeded") == "401"
    loaded = tab.browser.execute_script("return performance.getEntriesByType('resource').map((e) => e.name)")
    assert loaded and all(url.startswith(tab.url) for url in loaded)


def test_a_job_is_found_by_its_id_cancelled_and_retried(client, tab):
    job = client.submit("double", [[1.0]] * 3, parameters={"sleep": 60})
    eventually(lambda: job.status().state == "running")
    tab.open("/inference")
    tab.browser.find_element("name", "id").send_keys(f" {job.id}", Keys.ENTER)
    eventually(lambda: tab.text("#state") == "running")
    eventually(lambda: tab.text("#progress") == "0 of 3 rows")
    tab.click("#cancel")
    eventually(lambda: tab.text("#state") == "canceled")
    assert job.status().state == "canceled"
    tab.click("#retry")
    eventually(lambda: tab.text("#run") == "2")

    job.cancel()
    eventually(lambda: tab.text("#state") == "canceled")
    tab.click("#tasks a")
    eventually(lambda: tab.text(".task-name-value") == "double")


def test_jobs_are_listed_by_state_and_model_a_page_at_a_time(client, tab):
    jobs = client.submit_many("listed", [[[1.0]]] * 52)
    client.results(jobs, return_exceptions=True)
    newest_first = sorted((job.id for job in jobs), reverse=True)
    tab.open("/inference/jobs?model=listed")
    tab.click('.task-state-filter[href*="failed"]')
    eventually(lambda: tab.text(".task-state-filter.active") == "Failed")
    eventually(lambda: tab.all(".jobs td a") == newest_first[:50])
    tab.click('[aria-label="Pages"] a')
    eventually(lambda: tab.all(".jobs td a") == newest_first[50:])
    tab.click('.task-state-filter[href*="succeeded"]')
    eventually(lambda: "No such jobs" in tab.text(".jobs"))


def test_names_metadata_and_errors_stay_text(client, tab):
    client.infer(MARKUP, [[1.0]])
    job = client.submit(MARKUP, {MARKUP: [[1.0]]}, metadata={MARKUP: f"</pre>{MARKUP} é"})
    job.wait()
    pages = {
        "/inference": [".model h2"],
        f"/inference/jobs?model={MARKUP}": [".jobs .why"],
        f"/inference/jobs/{job.id}": ["#model", "#error", "#metadata"],
        f"/inference/jobs/{MARKUP}": ["#live"],
        "/tasks": ["#tasks-table"],
    }
    for path, places in pages.items():
        tab.open(path)
        for place in places:
            eventually(lambda place=place: MARKUP in tab.text(place))
        assert tab.all("main img", "src") == []


def test_another_site_cannot_cancel_a_job_though_there_is_no_login(site, client, tab):
    job = client.submit("double", [[1.0]], parameters={"sleep": 60})
    path = f"/inference/jobs/{job.id}/cancel"
    with visitor(site.server, "/ops") as web:
        token = form_token(web, job)
        assert web.get(path).status_code == 405
        assert web.post(path).status_code == 403
        for headers in (
            {"Sec-Fetch-Site": "same-site"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
        ):
            assert web.post(path, data=token, headers=headers).status_code == 403

    # To the browser, localhost is another site than 127.0.0.1.
    tab.open(f"/inference/jobs/{job.id}")
    form = tab.all("#live form", "outerHTML")[0].replace('action="/ops', f'action="{tab.url}')
    tab.browser.get(f"http://localhost:{site.server.port}/ops/healthcheck")
    tab.browser.execute_script("document.body.innerHTML = arguments[0]", form)
    tab.click("#cancel")
    eventually(lambda: "came from another site" in tab.text("main"))
    assert not job.status().state.final
    job.cancel()


def test_a_new_flower_has_the_same_metrics_and_read_only_changes_nothing(site, client, tab):
    client.infer("double", [[1.0]])
    live = client.submit("double", [[1.0]], parameters={"sleep": 60})
    ended = client.submit("nothing", [[1.0]])
    ended.wait()
    second = site.flower("--read-only")
    other = Tab(tab.browser, second.url)
    other.open("/inference#60m")
    succeeded = client.stats().models["double"].total.succeeded
    eventually(lambda: other.metric(DOUBLE, "succeeded") == f"{succeeded:,}")

    with visitor(site.server, "/ops") as writable, visitor(second) as web:
        for job, action in ((live, "cancel"), (ended, "retry")):
            token = form_token(writable, job)
            web.cookies = writable.cookies
            answer = web.post(f"/inference/jobs/{job.id}/{action}", data=token)
            assert (answer.status_code, "read-only" in answer.text) == (403, True)
            other.open(f"/inference/jobs/{job.id}")
            assert other.text("#state") and not other.all("#live button")
    assert (live.status().state.final, ended.status().run) == (False, 1)
    live.cancel()
    second.stop()
    eventually(lambda: "Flower does not answer" in other.text("#problem"))


def test_outages_are_shown(site, client, tab):
    """It breaks the module's site, so it comes last."""
    site.triton.kill()
    job = client.submit("double", [[1.0]])
    eventually(lambda: job.status().detail)
    tab.open(f"/inference/jobs/{job.id}")
    eventually(lambda: site.triton.url in tab.text("#detail"))
    tab.open("/inference")
    eventually(lambda: site.triton.url in tab.metric(DOUBLE, "detail") and "down: " in tab.text("#servers"))

    site.redis.kill()
    eventually(lambda: "cannot be reached" in tab.text("#problem"))
    assert tab.text("#pulse-text") == "Out of date"
    site.redis.start()
    eventually(lambda: tab.text("#pulse-text") == "Live")
    assert tab.all("#problem", "hidden") == [True]
