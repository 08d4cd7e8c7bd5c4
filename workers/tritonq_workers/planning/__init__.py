"""Internal. Decides what to send to a model, with no I/O: validation, row order, chunks and limits."""
