-- Stores new jobs that have small inputs and the same options, as queued.
-- Arguments: common (the fields that all the records have), jobs (`NewJob`s), limits, replicated.
-- Blobs: each job's input.
-- Returns JSON: ids (of the jobs before the first that is refused), and refused (that job's {outcome, ...}).
local admission = require 'admission'
local new_jobs = require 'new_jobs'
local records = require 'records'
local script = require 'script'
local shared_tasks = require 'shared_tasks'

local args, groups_by_rows = script.args, {}

local function add_record(new)
  local groupable = shared_tasks.can_join(new) and not (new.idempotency or new.lengths)
  local job = groupable and groups_by_rows[new.rows] or new_jobs.group(new)
  if groupable then groups_by_rows[new.rows] = job end
  new_jobs.add(job, new)
end

local ids, reply, accepted, accepted_ids, inputs = {}, {ids = {}}, {}, {}, {}
for i, new in ipairs(args.jobs) do ids[i] = new.id end
records.check_absent(ids) -- They exist only if this call is being repeated.
for i, new in ipairs(args.jobs) do
  local answer = admission.duplicate(new) or new_jobs.uneven_refusal(new)
    or admission.refusal(args.common, new.bytes, new.rows)
  if answer and answer.outcome ~= 'stored' then
    reply.refused = answer
    break
  end
  reply.ids[i] = answer and answer.id or new.id
  if not answer then
    new_jobs.take_idempotency_key(new)
    add_record(new)
    local number = #accepted + 1
    accepted[number], accepted_ids[number], inputs[number] = new, new.id, script.blob(i)
  end
end

records.set_each('input', accepted_ids, inputs)
new_jobs.enqueue(accepted)
return new_jobs.conclude(reply)
