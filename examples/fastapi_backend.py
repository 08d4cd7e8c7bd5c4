"""A web backend that queues inference and answers at once.

Run `tritonq up`, and then `uvicorn --app-dir examples fastapi_backend:app`.
"""

import math

from fastapi import FastAPI, HTTPException, Response

import tritonq

client = tritonq.AsyncClient()
app = FastAPI()


@app.post("/doublings", status_code=202)
async def start(rows: list[list[float]]) -> dict[str, str]:
    try:
        job = await client.submit("double", {"X": rows})
    except tritonq.InvalidInput as error:
        raise HTTPException(422, str(error)) from None
    except tritonq.QueueFull as error:
        raise HTTPException(429, str(error), {"Retry-After": str(math.ceil(error.retry_after))}) from None
    return {"id": job.id}


@app.get("/doublings/{job_id}")
async def look(job_id: str, response: Response) -> dict[str, object]:
    """Waits a little, so that a page can ask in a loop."""
    try:
        result = await client.job(job_id).result(timeout=10)
    except tritonq.WaitTimeout:
        response.status_code = 202
        return {"rows_done": (await client.job(job_id).status()).rows_done}
    except tritonq.JobNotFound as error:
        raise HTTPException(404, str(error)) from None
    except (tritonq.JobFailed, tritonq.JobCanceled, tritonq.DeadlineExceeded) as error:
        raise HTTPException(409, str(error)) from None
    return {"rows": [row.tolist() for row in result["Y"]]}
