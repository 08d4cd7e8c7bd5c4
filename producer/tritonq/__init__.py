"""A durable job queue for NVIDIA Triton. The names listed here are the whole public interface."""

from tritonq._async_client import AsyncClient, AsyncJob
from tritonq._client import Client, Job
from tritonq._core import ModelInfo
from tritonq._errors import (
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
from tritonq._results import Part, Result
from tritonq._stats import Stats
from tritonq._status import JobState, JobStatus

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
