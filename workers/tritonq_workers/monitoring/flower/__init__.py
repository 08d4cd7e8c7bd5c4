"""Internal. Flower, with an Inference tab and tritonq's metrics."""
