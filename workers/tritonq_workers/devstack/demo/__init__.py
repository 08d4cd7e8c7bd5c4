"""The demo's parts: a real embedding model, and real text to embed."""
