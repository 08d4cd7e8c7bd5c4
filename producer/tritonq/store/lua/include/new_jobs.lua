-- Makes the records and the first tasks of new jobs, from a `NewJob` and the arguments `common` and `limits`.
local catalog = require 'catalog'
local permits = require 'permits'
local records = require 'records'
local script = require 'script'
local shared_tasks = require 'shared_tasks'
local states = require 'states'
local tasks = require 'tasks'

local new_jobs = {}

-- Returns a refusal if the job's inputs differ in length, and its model is known to take batches.
function new_jobs.uneven_refusal(new)
  local entry = new.lengths and catalog.entry(script.args.common.model)
  return entry and (entry.max_batch_size or 0) > 0 and {outcome = 'uneven'}
end

function new_jobs.take_idempotency_key(new)
  if new.idempotency then redis.call('SET', script.key('idempotency', new.idempotency), new.id) end
end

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

-- Queues jobs that have been added to a group. Each joins an unclaimed task, or gets a new one.
function new_jobs.enqueue(added)
  local sharing = {}
  for _, new in ipairs(added) do
    local job = records.find(new.id)
    if not job.state then states.start_run(job) end
    if shared_tasks.can_join(new) then
      sharing[#sharing + 1] = new
    else
      permits.send_or_park(tasks.new(job, {{job.id, 1, 0, job.rows}}, job))
    end
  end
  if #sharing > 0 then shared_tasks.join(script.args.common, sharing, 1) end
end

-- Ends a submit, and returns its reply as JSON.
function new_jobs.conclude(reply)
  -- WAIT covers only a connection's own writes, and a repeated submit would have none.
  if script.args.replicated then redis.call('SET', script.key('replicated'), script.now, 'PX', 1000) end
  return cjson.encode(reply)
end

return new_jobs
