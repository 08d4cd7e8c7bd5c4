"""Internal. The HTTP transport. No other package imports aiohttp."""
