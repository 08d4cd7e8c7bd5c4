-- Gives a worker the lease on a task, and permits, if it has the task's newest message and a permit is free.
-- Arguments: task, message, token, lease_ms, and sharing: the models whose jobs this worker joins in one request.
-- Returns {'refused' or 'newer', why}, or {'filling'} (ask again shortly), or {'claimed', the `Claim` as JSON,
--   the job spans, and for a single span its job's record and small input}. The worker reads the records of
--   several jobs by itself, since time in Lua blocks all of Redis.
local catalog = require 'catalog'
local leases = require 'leases'
local messages = require 'messages'
local obsolete = require 'obsolete'
local permits = require 'permits'
local progress = require 'progress'
local script = require 'script'
local tasks = require 'tasks'

local BURST_GAP, FILL_FOR = 1, 16
local args, key, now = script.args, script.key, script.now

local task, newer = tasks.find(args.task)
if newer then return {'newer', 'a newer tritonq stored this task: upgrade this worker'} end
local repeated = task and task.token == args.token
if not (repeated or task and task.message == args.message) then return {'refused', 'the message is out of date'} end
if not repeated and obsolete.drop(task) then return {'refused', 'its jobs have ended'} end

-- During a burst of submits, a short wait lets the task fill, which saves many tasks. A single job never waits.
local open = task.open and script.get_json(task.open)
open = open and open.task == task.id and open
if open and math.max(open.gap, now - open.joined_at) <= BURST_GAP and now - task.created_at < FILL_FOR then
  return {'filling'}
end

local job_spans, rows = redis.call('LRANGE', tasks.spans_key(task.id), 0, -1), 0
for _, span in ipairs(job_spans) do
  local start, stop = span:match(' %d+ (%d+) (%d+)')
  rows = rows + stop - start
end

local function permits_to_grant()
  local free = permits.free(task.model)[permits.class(task)]
  if task.exclusive then return free end
  local _, exclusive_rank = permits.first_parked(permits.EXCLUSIVE, task.model)
  if exclusive_rank < tasks.rank(task) then return 0 end
  if task.parent then return math.min(free, math.ceil(permits.per_slice(task.model))) end
  local _, slice_limit = permits.limits(task.model)
  local entry = catalog.entry(task.model)
  local chunk_rows = math.min(cjson.decode(task.request).batch_size or rows, entry and entry.chunk_rows or rows)
  local chunks = math.max(args.sharing[task.model] and 1 or #job_spans, math.ceil(rows / math.max(1, chunk_rows)))
  return math.min(free, slice_limit, math.max(1, chunks))
end

if not repeated then
  messages.forget(task)
  if task.woken then redis.call('DEL', key('woken', task.model)) end
  task.woken = nil
  local granted = permits_to_grant()
  if granted <= 0 or (task.may_crash and leases.quarantine_is_taken()) then
    if granted <= 0 then permits.park(task) else leases.wait_for_quarantine(task) end
    permits.wake(task.model)
    return {'refused', 'waiting for its turn'}
  end
  if open then redis.call('SET', task.open, cjson.encode({joined_at = open.joined_at}), 'PX', FILL_FOR) end
  if task.may_crash then redis.call('SET', key('quarantine'), task.id) end
  task.token, task.claimed_at, task.claimed_by, task.pending_rows, task.open = args.token, now, args.message, rows, nil
  task.limit = permits.limits(task.model)
  redis.call('ZADD', key('leases'), now + args.lease_ms, task.id)
  leases.hold_permits(task, granted)
  local parent = tasks.parent(task)
  if parent then progress.set_running(task, parent) end
  permits.wake(task.model)
end

local claim = {
  model = task.model, request = task.request, permits = task.permits, limit = task.limit,
  is_slice = task.parent ~= nil, exclusive = task.exclusive or false, attempts = task.attempts, now_ms = now,
  waiting_for = task.waiting_for or '', waited_ms = now - (task.waiting_since or now), search = task.search,
}
local id = #job_spans == 1 and job_spans[1]:match('%S+')
return {'claimed', cjson.encode(claim), job_spans, id and redis.call('MGET', key('job', id), key('input', id))}
