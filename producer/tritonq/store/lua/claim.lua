-- Gives a task's lease and permits to a worker.
-- Precondition: the message is the task's newest, and the model's gate has room.
-- Arguments: task, message, token, lease_ms.
-- Returns {JSON}, with `refused` (why) or `filling` (ask again in a moment). Or else {the claim as JSON,
--   the members, and for a lone one its job's record and small input}. The worker reads those of several
--   by itself, and leaves out the jobs that have ended, since Lua's time is the scarcer.

local STREAM_GAP, FILL_FOR = 1, 16

local function refuse(reason, newer) return {encode({refused = reason, newer = newer})} end

local task, newer = find_task(args.task)
if newer then return refuse('a newer tritonq stored this task: upgrade this worker', true) end
local again = task and task.token == args.token
if not again and not (task and task.message == args.message) then return refuse('the message is out of date') end

-- While submits stream in, a moment's wait saves many tasks. A lone job never waits.
local open = task.open and get_json(task.open)
open = open and open.task == task.id and open
if open and math.max(open.gap, now - open.joined_at) <= STREAM_GAP and now - task.created_at < FILL_FOR then
  return {encode({filling = true})}
end

local members, rows = call('LRANGE', key('members', task.id), 0, -1), 0
for _, member in ipairs(members) do
  local start, stop = member:match(' %d+ (%d+) (%d+)')
  rows = rows + stop - start
end

local function permits_due()
  local free = room(task.model)[class_of(task)]
  if task.alone then return free end
  local _, rank_alone = first_parked('alone', task.model)
  if rank_alone < rank_of(task) then return 0 end
  if task.job then return math.min(free, math.ceil(bulk_share(task.model))) end
  local entry, _, bulk_limit = catalogued(task.model), limits(task.model)
  local batch = decode(task.request).batch_size or entry and entry.chunk_rows
  return math.min(free, bulk_limit, math.max(1, batch and math.ceil(rows / batch) or #members))
end

if not again then
  forget_message(task)
  if task.woken then call('DEL', key('woken', task.model)) end
  task.woken = nil
  local permits = permits_due()
  if permits <= 0 or (task.suspect and quarantine_taken()) then
    if permits <= 0 then park(task) else await_quarantine(task) end
    wake(task.model)
    return refuse('waiting for its turn')
  end
  if open then call('SET', task.open, encode({joined_at = open.joined_at}), 'PX', FILL_FOR) end
  if task.suspect then call('SET', key('quarantine'), task.id) end
  task.token, task.claimed_at, task.claimed_by, task.owes, task.open = args.token, now, args.message, rows, nil
  call('ZADD', key('leases'), now + args.lease_ms, task.id)
  hold(task, permits)
  local owner = owner_of(task)
  if owner then set_running(task, owner) end
  wake(task.model)
end

local claim = {
  model = task.model, request = task.request, permits = task.permits, limit = limits(task.model),
  bulk = task.job ~= nil, alone = task.alone or false, strikes = task.strikes, now_ms = now,
  waiting_for = task.waiting_for or '', waited_ms = now - (task.waiting_since or now),
}
local lone = #members == 1 and members[1]:match('%S+')
return {encode(claim), members, lone and call('MGET', key('job', lone), key('input', lone))}
