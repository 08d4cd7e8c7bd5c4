# The globals that Redis gives a script, for selene.
globals:
  ARGV:
    any: true
  cjson.decode:
    args: [{ type: string }]
  cjson.encode:
    args: [{ type: any }]
  redis.call:
    args: [{ type: "..." }]
  redis.pcall:
    args: [{ type: "..." }]
  redis.sha1hex:
    args: [{ type: string }]
  struct.unpack:
    args: [{ type: string }, { type: string }, { type: number }]
