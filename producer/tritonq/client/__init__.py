"""The sync and async clients, and the `JobService` behind them. Internal: import from `tritonq`."""
