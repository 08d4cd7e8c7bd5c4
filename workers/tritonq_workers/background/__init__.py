"""Internal. The loops that a worker runs beside its tasks, such as the sweeper and the heartbeat."""
