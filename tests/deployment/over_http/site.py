"""A deployment that reaches its Tritons over HTTP."""

from tests.site import Site


class HttpSite(Site):
    def own_triton(self, *models, **options):
        """The server's `url` is its HTTP one, so that a test for gRPC runs unchanged."""
        server = super().own_triton(*models, **options)
        server.grpc_url, server.url = server.url, server.http_url
        self.triton_url = server.url
        return server
