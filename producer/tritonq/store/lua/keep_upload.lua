-- Renews an upload's expiry, in the transaction that adds to it.
-- Arguments: id, ttl_ms.
--
-- A write on a connection that was given up can arrive after its submit, and must not make the job's input
-- expire. GT leaves a key with no expiry alone. One with no index is what such a write has just made anew.

local input = key('input', args.id)
if call('HEXISTS', input, 'index') == 0 then return call('PEXPIRE', input, args.ttl_ms) end
return call('PEXPIRE', input, args.ttl_ms, 'GT')
