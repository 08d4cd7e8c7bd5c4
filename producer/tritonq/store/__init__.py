"""The job store: every state change is one Lua script, behind one typed function."""
