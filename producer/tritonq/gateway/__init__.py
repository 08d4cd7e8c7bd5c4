"""The HTTP gateway, which needs the [gateway] extra. Only `create_app` is public."""

from typing import TYPE_CHECKING

__all__ = ["create_app"]

if TYPE_CHECKING:
    from tritonq.gateway.app import create_app
else:

    def __getattr__(name: str) -> object:
        # Imported on first use, so that `settings` and `transcode` can be imported without FastAPI.
        if name != "create_app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tritonq.gateway.app import create_app

        return create_app
