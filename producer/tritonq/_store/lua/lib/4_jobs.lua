-- Job records: read once a script, changed as tables, and written back at its end.

local loaded, as_read, changed, announced, outlive = {}, {}, {}, {}, {}

-- The job, or false. A record in a newer format is never touched: it comes second, as text.
local function find_job(id)
  if loaded[id] == nil then
    local text = call('GET', key('job', id))
    local job = text and decode(text)
    if job and job.format > FORMAT then return false, text end
    loaded[id], as_read[id] = job, text
  end
  return loaded[id]
end

local function record_of(job) return changed[job.id] and encode(job) or as_read[job.id] end
local function save(job) changed[job.id] = job end
local function announce(job) announced[job.id] = true end
local function is_live(job) return job.state == 'queued' or job.state == 'running' end

local function leave_state(job)
  call('ZREM', key('jobs', job.state), job.id)
  if job.state == 'queued' then call('ZREM', key('queued', job.model), job.id) end
end

local function enter_state(job, state)
  if job.state then leave_state(job) end
  job.state = state
  call('ZADD', key('jobs', state), '0', job.id)
  save(job)
end

-- The keys that live and expire with a job's record.
local function belongings(job)
  local names = {key(job.small_result and 'result' or 'output', job.id)}
  if job.state ~= 'succeeded' then names[2] = key('input', job.id) end
  if job.idempotency then names[#names + 1] = key('idempotency', job.idempotency) end
  return names
end

local function start_run(job)
  job.run, job.queued_at, job.deadline_at = job.run + 1, now, now + job.deadline_ms
  job.cursor, job.tasks, job.held_ms, job.triton_ms = job.rows, 0, 0, 0
  enter_state(job, 'queued')
  call('ZADD', key('queued', job.model), now, job.id)
  call('ZADD', key('deadlines'), job.deadline_at, job.id)
  grow_backlog(job.model, 1, job.rows - job.rows_done)
end

-- Tasks of one job overlap in time, so each clock counts a moment only once.
local function clock_since(job, name, since)
  local last = job[name .. '_at'] or job.queued_at
  job[name .. '_ms'] = job[name .. '_ms'] + math.max(0, now - math.max(since, last))
  job[name .. '_at'] = now
  save(job)
end

-- A notice is a copy of the record, so it is still delivered after the job is retried or gone.
local function post_notices(job)
  for kind in pairs(job.notify) do
    job.deliveries = job.deliveries or {}
    job.deliveries[kind] = {state = 'pending', attempts = 0}
    local id = job.id .. '-' .. job.run .. '-' .. kind
    call('SET', key('notice', id), encode({format = FORMAT, id = id, kind = kind, attempts = 0, job = job}))
    call('ZADD', key('outbox', kind), now, id)
  end
end

local function end_job(job, state, code, message)
  job.finished_at, job.expires_at, job.detail = now, now + job.ttl_ms, nil
  job.error = code and {code = code, message = message}
  enter_state(job, state)
  call('ZREM', key('deadlines'), job.id)
  call('ZADD', key('expiry'), job.expires_at, job.id)
  if state == 'succeeded' then call('UNLINK', key('input', job.id)) end
  for _, name in ipairs(belongings(job)) do call('PEXPIREAT', name, job.expires_at) end
  outlive[state] = math.max(outlive[state] or 0, job.expires_at)
  grow_backlog(job.model, -1, job.rows_done - job.rows)
  count(job.model, state, 1)
  if job.started_at then observe(job.model, 'run', now - job.started_at) end
  if job.notify then post_notices(job) end
  announce(job)
end

-- Why a live job makes no progress, as far as anyone knows.
local function waiting_reason(job)
  local queue = queue_of(job.model)
  if call('EXISTS', key('consumed', queue)) == 0 then
    return "no worker is consuming queue '" .. queue .. "': start one with `tritonq worker`"
  end
  local pause = get_json(key('pause', job.model))
  return pause and pause.reason or job.detail
end

-- As find_job, and whoever first sees a job past its deadline ends it.
local function current_job(id)
  local job, newer = find_job(id)
  if job and is_live(job) and now >= job.deadline_at then
    local reason = waiting_reason(job)
    end_job(job, 'timed_out', 'deadline_exceeded',
      'not finished within its deadline of ' .. job.deadline_ms / 1000 .. ' s' .. (reason and '; ' .. reason or ''))
  end
  return job, newer
end

-- The job, if this run of it still wants results.
local function live_run(id, run)
  local job = current_job(id)
  return job and job.run == run and is_live(job) and job
end

local function write_jobs()
  for id, job in pairs(changed) do
    if job.expires_at then
      call('SET', key('job', id), encode(job), 'PXAT', job.expires_at)
    else
      call('SET', key('job', id), encode(job))
    end
  end
  -- An index of finished jobs goes with its last job, even with no worker left to sweep it.
  for state, time in pairs(outlive) do
    for _, index in ipairs({key('expiry'), key('jobs', state)}) do
      if call('PEXPIRETIME', index) < time then call('PEXPIREAT', index, time) end
    end
  end
  local ids = {}
  for id in pairs(announced) do ids[#ids + 1] = id end
  if #ids > 0 then call('PUBLISH', key('events'), table.concat(ids, ' ')) end
end
