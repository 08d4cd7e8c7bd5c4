"""Internal. The checks behind `tritonq doctor`, and the workers' health probe."""
