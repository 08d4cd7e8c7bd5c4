"""Internal. The Triton replicas, and the `Transport` through which each is called."""
