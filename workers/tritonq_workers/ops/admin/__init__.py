"""What `tritonq models` and `tritonq server` ask of Triton, and how they show it."""
