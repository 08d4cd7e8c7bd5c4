"""Everything that speaks to Triton."""
