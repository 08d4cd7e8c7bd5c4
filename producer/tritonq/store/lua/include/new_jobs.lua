-- Makes the records of new jobs, from a `NewJob` and the arguments `common` and `limits`.
local records = require 'records'
local script = require 'script'

local new_jobs = {}

-- Returns a group with this job's fields, no state and no member yet.
function new_jobs.group(new)
  local common = script.args.common
  local job = {
    format = script.FORMAT, created_at = script.now, run = 0, rows_done = 0, rows_failed = 0, done = {},
    rows = new.rows, blocks = new.blocks, lengths = new.lengths, sequences = new.sequences,
    idempotency = new.idempotency, fingerprint = new.fingerprint,
    store_bytes = common.priority == 'low' and script.args.limits.store_bytes or nil,
  }
  for name, value in pairs(common) do job[name] = value end
  return records.new_group(job, new.id)
end

function new_jobs.add(group, new)
  local metadata = new.metadata and '"metadata":' .. cjson.encode(new.metadata) .. ',' or ''
  records.add_to_group(group, new.id, string.format('{"id":"%s","bytes":%d,%s\n', new.id, new.bytes, metadata))
end

return new_jobs
