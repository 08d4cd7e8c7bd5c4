"""The HTTP gateway: the Open Inference Protocol, through the queue. `tritonq.gateway` is its public face."""
