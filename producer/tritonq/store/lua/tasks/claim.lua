-- Gives a worker the lease on a task, and permits, if it has the task's newest message and a permit is free.
-- Arguments: task, message, token, lease_ms, and hints (`ClaimHints`).
-- Returns {'refused' or 'newer', why}, or {'filling', milliseconds until the next try}, or {'claimed', the
--   `Claim` as JSON, the job spans, and for a single span its job's record and small input}. The worker reads
--   the records of several jobs by itself, since time in Lua blocks all of Redis.
local catalog = require 'catalog'
local leases = require 'leases'
local merging = require 'merging'
local messages = require 'messages'
local meters = require 'meters'
local obsolete = require 'obsolete'
local parking = require 'parking'
local permits = require 'permits'
local progress = require 'progress'
local script = require 'script'
local shares = require 'shares'
local tasks = require 'tasks'

local QUICK_GAP, LATE_GAP, QUICK_POLL, QUICK_FILL, MANY_JOBS, LAST_JOIN_KEPT = 1, 3, 4, 16, 8, 50
local args, hints, key, now = script.args, script.args.hints, script.key, script.now

local task, newer = tasks.find(args.task)
if newer then return {'newer', 'a newer tritonq stored this task: upgrade this worker'} end
local repeated = task and task.token == args.token
if not (repeated or task and task.message == args.message) then return {'refused', 'the message is out of date'} end
if not repeated and obsolete.drop(task) then return {'refused', 'its jobs have ended'} end

-- While jobs arrive close together, a short wait lets the task fill, which saves many tasks.
-- The second half of the wait is worth it only where many jobs arrive.
local open = task.open and script.get_json(task.open)
open = open and open.task == task.id and open
if open then
  local age = now - task.created_at
  local fill = open.gap <= hints.fill_ms / 2 and hints.fill_ms / (open.jobs < MANY_JOBS and 2 or 1) or 0
  if age < fill then return {'filling', math.ceil(fill - age)} end
  -- One late submit does not end a quick run of them, since a client is often preempted for a moment.
  local longest_gap = open.jobs > 2 and LATE_GAP or QUICK_GAP
  if math.max(open.gap, now - open.joined_at) <= longest_gap and age < QUICK_FILL then
    return {'filling', math.max(QUICK_POLL, math.min(age, QUICK_FILL - age))}
  end
end

local job_spans, rows = {}, 0
local function count_spans(more)
  for _, span in ipairs(more) do
    local start, stop = span:match(' %d+ (%d+) (%d+)')
    job_spans[#job_spans + 1], rows = span, rows + stop - start
  end
end
count_spans(redis.call('LRANGE', tasks.spans_key(task.id), 0, -1))

-- Returns how many calls the task will probably make, and how much of a permit each takes.
local function planned_calls()
  local entry = catalog.entry(task.model) or {}
  local chunk_rows = math.min(cjson.decode(task.request).batch_size or rows, entry.chunk_rows or rows)
  local apart = task.mixed or not hints.shares_requests
  local calls = math.max(1, apart and #job_spans or 1, math.ceil(rows / math.max(1, chunk_rows)))
  if task.search or hints.smallest_cost == 1 or (entry.max_batch_size or 0) == 0 then return calls, 1 end
  return calls, math.min(1, math.max(hints.smallest_cost, rows / calls / entry.max_batch_size))
end

-- Returns how many calls the task may have in flight, and how much of a permit each takes.
local function grant(free)
  if task.exclusive then return free, 1 end
  local calls, cost = planned_calls()
  if task.parent then return permits.slice_calls(task.model, free, cost), cost end
  local _, slice_limit = permits.limits(task.model)
  return math.min(calls, math.floor(math.min(free, slice_limit) / cost)), cost
end

-- On a model with tenants, a task that was sent without waiting for its turn has to go back and wait.
local function is_its_turn()
  if catalog.has_tenants(task.model) then return task.woken end
  if task.exclusive or not permits.any_parked(task.model) then return true end
  local exclusive = parking.first(permits.EXCLUSIVE, task.model)
  return not (exclusive and exclusive.rank < tasks.rank(task))
end

-- Charges the task's tenant for the rows that it will probably send. `finish.lua` adds any beyond that.
local function take_turn(free)
  local own_rows, _, slice_limit = rows, permits.limits(task.model)
  free = math.min(free, slice_limit)
  if open then
    open.jobs, open.rows = #job_spans, rows -- Other claims may have taken some.
    count_spans(merging.top_up(task, open, free, hints))
  end
  if rows > own_rows then -- Each tenant has paid for its rows, and none pays for what becomes of the others'.
    shares.charge(task, task.tenant, own_rows)
    task.tenant = shares.ALL_TENANTS
    return
  end
  local parent, calls, cost = tasks.parent(task), grant(free)
  local rounds = (task.search or parent and not parent.slice_rows) and 1 or hints.rounds
  task.charged = math.min(rows, rounds * calls * cost * catalog.chunk_rows(task.model))
  shares.charge(task, task.tenant, task.charged)
end

if not repeated then
  messages.forget(task)
  if task.woken then redis.call('DEL', catalog.permits_key('woken', task.model)) end
  local free = permits.free(task.model)
  local available = is_its_turn() and free[permits.class(task)] or 0
  task.woken, task.charged, task.extensions = nil, nil, nil
  if available <= 0 or (task.may_crash and leases.quarantine_is_taken()) then
    if available <= 0 then permits.park(task) else leases.wait_for_quarantine(task) end
    permits.wake(task.model)
    return {'refused', 'waiting for its turn'}
  end
  if catalog.has_tenants(task.model) and permits.any_parked(task.model) then take_turn(available) end
  local calls, cost = grant(available)
  if open then redis.call('SET', task.open, cjson.encode({joined_at = open.joined_at}), 'PX', LAST_JOIN_KEPT) end
  if task.may_crash then redis.call('SET', key('quarantine'), task.id) end
  task.token, task.claimed_at, task.claimed_by, task.pending_rows, task.open = args.token, now, args.message, rows, nil
  task.limit, task.cost, task.held = permits.limits(task.model), cost, free.held + calls * cost
  redis.call('ZADD', key('leases'), now + args.lease_ms, task.id)
  leases.hold_permits(task, calls)
  local parent = tasks.parent(task)
  if parent then
    meters.read_job(parent)
    progress.set_running(task, parent)
  end
  permits.wake(task.model)
end

local claim = {
  model = task.model, request = task.request, calls = task.calls, cost = task.cost, held = task.held,
  limit = task.limit, is_slice = task.parent ~= nil, exclusive = task.exclusive or false,
  attempts = task.attempts, now_ms = now, waiting_for = task.waiting_for or '',
  waited_ms = now - (task.waiting_since or now), search = task.search,
}
local id = #job_spans == 1 and job_spans[1]:match('%S+')
return {'claimed', cjson.encode(claim), job_spans, id and redis.call('MGET', key('job', id), key('input', id))}
