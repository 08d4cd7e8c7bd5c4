"""A durable job queue for NVIDIA Triton. The names listed here are the whole public interface."""

from tritonq.client.async_client import AsyncClient, AsyncJob
from tritonq.client.stats import Stats
from tritonq.client.sync_client import Client, Job
from tritonq.core.errors import (
    DeadlineExceeded,
    IdempotencyConflict,
    InvalidInput,
    InvalidSettings,
    JobCanceled,
    JobFailed,
    JobNotFound,
    QueueFull,
    StoreUnavailable,
    TritonqError,
    UnsupportedFormat,
    WaitTimeout,
)
from tritonq.core.results import Part, Result
from tritonq.core.status import JobState, JobStatus, ModelInfo

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "Client",
    "DeadlineExceeded",
    "IdempotencyConflict",
    "InvalidInput",
    "InvalidSettings",
    "Job",
    "JobCanceled",
    "JobFailed",
    "JobNotFound",
    "JobState",
    "JobStatus",
    "ModelInfo",
    "Part",
    "QueueFull",
    "Result",
    "Stats",
    "StoreUnavailable",
    "TritonqError",
    "UnsupportedFormat",
    "WaitTimeout",
]
