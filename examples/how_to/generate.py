"""Streams a language model's answer to a browser. See docs/how-to/generation.md.

Run it with `uvicorn generate:app`.
"""

import json
from pathlib import Path
from typing import Annotated

from fastapi import Body, FastAPI, Header
from fastapi.responses import FileResponse, StreamingResponse

import tritonq

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
SAMPLING = {"stream": True, "sampling_parameters": json.dumps({"max_tokens": 64})}

client = tritonq.AsyncClient()
app = FastAPI()


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("generate.html"))


@app.post("/answers", status_code=202)
async def ask(question: Annotated[str, Body(embed=True, max_length=2000)]) -> dict[str, str]:
    job = await client.submit("llm", {"text_input": [CHAT.format(question)]}, shared=SAMPLING, deadline=300)
    return {"id": job.id}


@app.get("/answers/{job_id}")
async def follow(job_id: str, last_event_id: Annotated[str | None, Header()] = None) -> StreamingResponse:
    return StreamingResponse(events(job_id, last_event_id), media_type="text/event-stream")


async def events(job_id, cursor):
    error = None
    try:
        async for part in client.job(job_id).stream(after=cursor):
            text = b"".join(part.outputs.get("text_output", [])).decode()
            yield f"id: {part.cursor}\ndata: {json.dumps({'text': text, 'attempt': part.attempt})}\n\n"
    except tritonq.TritonqError as failure:
        error = str(failure)
    yield f"event: end\ndata: {json.dumps({'error': error})}\n\n"
