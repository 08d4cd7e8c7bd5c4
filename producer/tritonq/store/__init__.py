"""Everything that touches Redis or stored payloads. Each change of state is one Lua script. Internal."""
