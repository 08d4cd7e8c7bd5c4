"""Internal. The commands that this package adds to `tritonq`, through entry points."""
