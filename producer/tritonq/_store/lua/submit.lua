-- Nothing -> queued, for jobs that share their options. Each joins an unclaimed task, or opens one.
-- Arguments: shared (the fields that all the records have), jobs (each one's own fields, with either
--   `blob`, its only block, or `fields`, the size of its uploaded input hash), limits, replicated.
-- Returns one {outcome, id} a job, and stops after the first that is not 'stored'.

local SMALL_ROWS = 256
local SHARED = {jobs = 512, rows = 1024, bytes = 8 * 1024 * 1024}
local shared = args.shared
local open_key = key('open', redis.sha1hex(FORMAT .. shared.priority .. shared.request .. shared.model))
local open = get_json(open_key)
local gap, joined = now - (open and open.joined_at or 0), false

local function enqueue(job)
  local members = {{job.id, job.run, 0, job.rows}}
  if job.rows > SMALL_ROWS or job.blocks > 1 or job.sequences then
    return offer(new_task(job, members, job))
  end
  if open and open.task and open.jobs < SHARED.jobs and open.rows + job.rows <= SHARED.rows
      and open.bytes + job.bytes <= SHARED.bytes and (joined or call('EXISTS', key('task', open.task)) == 1) then
    add_members(open.task, members)
  else
    local task = new_task(job, members)
    task.open = open_key
    offer(task)
    open = {task = task.id, jobs = 0, rows = 0, bytes = 0}
  end
  open.jobs, open.rows, open.bytes = open.jobs + 1, open.rows + job.rows, open.bytes + job.bytes
  joined = true
end

local function take_input(job)
  local input, entry = key('input', job.id), catalogued(shared.model)
  if job.lengths and entry and entry.max_batch_size and entry.max_batch_size > 0 then
    return {outcome = 'uneven'}
  elseif job.blob then
    local refused = refusal(shared.priority, job.bytes)
    if refused then return refused end
    call('HSET', input, '0', blob(job.blob))
  elseif call('HLEN', input) == job.fields then
    call('PERSIST', input)
  else
    return {outcome = 'upload_lost'}
  end
end

local function submit(job)
  local answer = repeated(job) or take_input(job)
  if job.fields then
    call('HDEL', key('uploads'), job.id)
    if answer and answer.id ~= job.id then call('UNLINK', key('input', job.id)) end
  end
  if answer then return answer end

  job.blob, job.fields = nil, nil
  for name, value in pairs(shared) do job[name] = value end
  job.format, job.created_at, job.run, job.rows_done, job.rows_failed, job.done = FORMAT, now, 0, 0, 0, {}
  loaded[job.id] = job
  if job.idempotency then call('SET', key('idempotency', job.idempotency), job.id) end
  start_run(job)
  enqueue(job)
  return {outcome = 'stored', id = job.id}
end

local answers = {}
for i, job in ipairs(args.jobs) do
  answers[i] = submit(job)
  if answers[i].outcome ~= 'stored' then break end
end
if joined then
  open.gap, open.joined_at = gap, now
  call('SET', open_key, encode(open))
end
-- WAIT only covers a connection's own writes, and a repeated submit has none.
if args.replicated then call('SET', key('replicated'), now, 'PX', 1000) end
return encode(answers)
