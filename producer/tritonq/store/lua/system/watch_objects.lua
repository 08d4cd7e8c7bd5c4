-- Lists jobs for the cleaner, or notes that the payload store is slow.
-- Arguments: url, ids, and optionally slow_ms.
local objects = require 'objects'
local script = require 'script'

local args, look_at = script.args, script.now + objects.FIRST_LOOK

for _, id in ipairs(args.ids) do redis.call('ZADD', objects.key(args.url), 'LT', look_at, id) end
if args.slow_ms then redis.call('SET', script.key('slow_store', args.url), 1, 'PX', args.slow_ms) end
