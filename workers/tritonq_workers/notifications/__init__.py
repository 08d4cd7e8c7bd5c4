"""Internal. Reports that a job has ended: by webhook, or by a task of the user's own Celery app."""


class Undelivered(Exception):
    """An attempt failed. The message is shown in the job's status, so it must hold no secret."""

    def __init__(self, message: str, *, final: bool = False, retry_after: float = 0) -> None:
        super().__init__(message)
        self.final, self.retry_after = final, retry_after
