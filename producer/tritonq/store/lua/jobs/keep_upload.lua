-- Renews an upload's expiry, in the transaction that adds a block to it.
-- Arguments: id, ttl_ms.
--
-- A write on an abandoned connection can arrive after the submit, and must not make a live job's input
-- expire: GT leaves a key without expiry alone. If the job is gone, that write made a new key with no index.
local script = require 'script'

local input, ttl_ms = script.key('input', script.args.id), script.args.ttl_ms
if redis.call('HEXISTS', input, 'index') == 0 then return redis.call('PEXPIRE', input, ttl_ms) end
return redis.call('PEXPIRE', input, ttl_ms, 'GT')
