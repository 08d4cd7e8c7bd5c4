"""`tritonq flower`."""

import typer

from tritonq_workers.monitoring.flower.server import serve


def flower(context: typer.Context) -> None:
    """Run Flower, with the Inference tab and Prometheus metrics.

    Further options go to Flower, such as --port=5555, --basic-auth=USER:PASSWORD or --read-only.

    It listens on loopback unless it has a login or an --address.
    """
    serve(context.args)
