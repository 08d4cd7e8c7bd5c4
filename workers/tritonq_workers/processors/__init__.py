"""Internal. Runs users' processors in child processes, so that one that hangs or crashes can be replaced."""
