"""Internal. The parts of `tritonq demo`: a real embedding model, and real text to embed."""
