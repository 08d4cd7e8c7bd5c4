"""From stored blocks to the chunks that Triton gets. No I/O."""
