"""The pages that list, show, cancel and retry jobs."""

import json
import logging
from urllib.parse import quote, urlencode

from tornado import web

from tritonq.client.service import checked_id
from tritonq.core.options import drop_none
from tritonq.core.status import JobState
from tritonq_workers.monitoring.flower.page import Page

_log = logging.getLogger(__name__)
_PAGE_SIZE = 50


class JobsPage(Page):
    async def get(self) -> None:
        if job_id := self.parameter("id"):
            self.redirect(f"{self.reverse_url('jobs')}/{quote(job_id, safe='')}")
            return
        state, model, after = map(self.parameter, ("state", "model", "after"))
        found = await self.call_store(self.service.jobs, state, model, _PAGE_SIZE + 1, after)
        self.render(
            "jobs.html",
            jobs=found[:_PAGE_SIZE],
            more=len(found) > _PAGE_SIZE,
            states=list(JobState),
            state=state,
            model=model,
            after=after,
            list_url=self._list_url,
        )

    def _list_url(self, **filters: str | None) -> str:
        return f"{self.reverse_url('jobs')}?{urlencode(drop_none(**filters))}"


class JobPage(Page):
    async def get(self, job_id: str) -> None:
        snapshot = await self.call_store(lambda: self.service.snapshot(checked_id(job_id)))
        job = snapshot.status()
        self.render(
            "job.html",
            job=job,
            metadata=json.dumps(job.metadata, indent=2, ensure_ascii=False).encode(errors="backslashreplace"),
            tasks={each: self.find_task(each) for each in reversed(snapshot.record.messages)},
            read_only=self.read_only,
        )


class JobAction(Page):
    async def post(self, job_id: str, action: str) -> None:
        if self.read_only:
            raise web.HTTPError(403, "Flower is read-only")
        act = self.service.cancel if action == "cancel" else self.service.retry
        job = await self.call_store(lambda: act(checked_id(job_id)))
        _log.info("%s of job %s from %s: it is %s", action, job.id, self.request.remote_ip, job.state)
        self.redirect(self.reverse_url("job", job.id), status=303)
