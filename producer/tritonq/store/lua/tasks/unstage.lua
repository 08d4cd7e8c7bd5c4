-- Removes the large pieces that this transaction wrote, unless they are committed. `commit.lua` may have
-- refused them, or not run at all because Redis did not know its hash.
-- Arguments: pieces, each as {job, start}.
local script = require 'script'

for _, piece in ipairs(script.args.pieces) do
  local output, start = script.key('output', piece[1]), piece[2]
  if redis.call('HEXISTS', output, 'stop:' .. start) == 0 then redis.call('HDEL', output, 'piece:' .. start) end
end
