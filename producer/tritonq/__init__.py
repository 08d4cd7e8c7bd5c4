"""tritonq."""
