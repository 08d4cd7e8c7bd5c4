-- Opens an upload: takes room for it, and starts the job's input hash with an expiry.
-- Arguments: job {id, bytes, idempotency, fingerprint}, priority, fields (the hash's final size),
--   ttl_ms, limits. Blob: the block index.
-- Returns {outcome}: 'reserved', an earlier job, or a refusal.

local new = args.job
call('HDEL', key('uploads'), new.id)
local answer = repeated(new) or refusal(args.priority, new.bytes)
if answer then return encode(answer) end

call('HSET', key('input', new.id), 'index', blob(1))
call('PEXPIRE', key('input', new.id), args.ttl_ms)
call('HSET', key('uploads'), new.id, encode({bytes = new.bytes, fields = args.fields}))
call('PEXPIRE', key('uploads'), 86400000)
call('DEL', key('memory'))
return encode({outcome = 'reserved'})
