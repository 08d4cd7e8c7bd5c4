"""Internal. The gRPC transport. No other package imports grpc."""
