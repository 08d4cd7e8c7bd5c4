"""Flower as an HTTP client sees it."""

import re

import httpx
from prometheus_client.parser import text_string_to_metric_families


def visitor(flower, prefix="", **options):
    return httpx.Client(base_url=flower.url + prefix, trust_env=False, timeout=30, **options)


def form_token(web, job):
    """What the job's page would send along with a press of its button."""
    page = web.get(f"/inference/jobs/{job.id}").raise_for_status().text
    return {"_xsrf": re.search(r'name="_xsrf" value="([^"]+)"', page)[1]}


def scrape(web):
    """Our samples' values, by their name and their labels' values in the labels' alphabetical order."""
    families = text_string_to_metric_families(web.get("/metrics").raise_for_status().text)
    return {
        (sample.name.removeprefix("tritonq_"), *dict(sorted(sample.labels.items())).values()): sample.value
        for family in families
        for sample in family.samples
        if sample.name.startswith("tritonq_")
    }


def queues(web):
    """The Broker tab: messages, parked tasks, workers, jobs and rows."""
    rows = re.findall(r"<tr>(.*?)</tr>", web.get("/broker").raise_for_status().text, re.DOTALL)
    cells = [re.findall(r"<td>(.*?)</td>", row) for row in rows[1:]]
    return {name: [int(each.replace(",", "")) for each in counts] for name, *counts in cells}
