"""Jobs under random faults, checked row by row. `make chaos` runs the long form."""
