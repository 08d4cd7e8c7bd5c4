"""The HTTP gateway as an ASGI app."""

from fastapi import FastAPI


def create_app() -> FastAPI:
    app = FastAPI()
    app.get("/v2/health/live")(lambda: {"live": True})
    return app
