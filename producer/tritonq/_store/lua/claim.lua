-- Gives a task's lease and permits to a worker, and its jobs go queued -> running.
-- Precondition: the message is the task's newest, and the model's gate has room.
-- Arguments: task, message, token, lease_ms.
-- Returns {JSON}, with either `refused` (why) or the claim; then each listed job's only block, or false.

local INLINE_BYTES, MESSAGES_KEPT = 65536, 5

local function refuse(reason) return {encode({refused = reason})} end

local function permits_for(task, members)
  local free = room(task.model)[class_of(task)]
  if task.alone then return free end
  local _, rank_alone = first_parked('alone', task.model)
  if rank_alone < rank_of(task) then return 0 end
  if task.job then return math.min(free, math.ceil(bulk_share(task.model))) end
  local entry, _, bulk_limit = catalogued(task.model), limits(task.model)
  local batch = decode(task.request).batch_size or entry and entry.chunk_rows
  return math.min(free, bulk_limit, batch and math.ceil(rows_in(members) / batch) or #members)
end

local function start(job)
  if job.state == 'queued' then
    enter_state(job, 'running')
    job.started_at = now
    observe(job.model, 'wait', now - job.queued_at)
  end
  job.messages = job.messages or {}
  table.insert(job.messages, args.message)
  if #job.messages > MESSAGES_KEPT then table.remove(job.messages, 1) end
  save(job)
end

local task, newer = find_task(args.task)
if newer then
  return {encode({refused = 'a newer tritonq stored this task: upgrade this worker', newer = true})}
end
local again = task and task.token == args.token
if not again and not (task and task.message == args.message) then return refuse('the message is out of date') end

local members = owed(task)
if not again then
  forget_message(task)
  if task.woken then call('DEL', key('woken', task.model)) end
  task.woken = nil
  local permits = #members > 0 and permits_for(task, members)
  if permits and permits <= 0 then
    park(task)
    wake(task.model)
    return refuse('waiting for a permit')
  end
  if permits and task.suspect then
    if quarantine_taken() then
      await_quarantine(task)
      wake(task.model)
      return refuse('waiting for another suspect to finish')
    end
    call('SET', key('quarantine'), task.id)
  end
  local open = task.open and get_json(task.open)
  if open and open.task == task.id then call('DEL', task.open) end
  if not permits then
    close_task(task)
    return refuse('its jobs have ended')
  end
  task.token, task.claimed_at, task.open = args.token, now, nil
  call('ZADD', key('leases'), now + args.lease_ms, task.id)
  hold(task, permits)
  wake(task.model)
end

local jobs, by_id, reply, inline_budget = {}, {}, {''}, 16 * INLINE_BYTES
for _, member in ipairs(members) do
  local job = find_job(member[1])
  if not by_id[job.id] then
    if not again then start(job) end
    by_id[job.id] = {
      id = job.id, run = job.run, rows = job.rows, bytes = job.bytes, blocks = job.blocks, spans = {},
      left_ms = job.deadline_at - now, pin = job.pin, pace = job.pace, lengths = job.lengths,
      sequences = job.sequences, witness = job.witness, rows_failed = job.rows_failed, trace = job.trace,
    }
    jobs[#jobs + 1] = by_id[job.id]
    local inline = job.blocks == 1 and job.bytes <= math.min(INLINE_BYTES, inline_budget)
    if inline then inline_budget = inline_budget - job.bytes end
    reply[#reply + 1] = inline and call('HGET', key('input', job.id), '0')
  end
  table.insert(by_id[job.id].spans, {member[3], member[4]})
end
reply[1] = encode({
  model = task.model, request = task.request, permits = task.permits, limit = limits(task.model),
  bulk = task.job ~= nil, alone = task.alone or false, strikes = task.strikes,
  waiting_for = task.waiting_for or '', waited_ms = task.waiting_since and now - task.waiting_since or 0, jobs = jobs,
})
return reply
