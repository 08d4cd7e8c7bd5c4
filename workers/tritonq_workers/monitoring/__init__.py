"""Internal. The Prometheus metrics, and the Flower dashboard that serves them."""
