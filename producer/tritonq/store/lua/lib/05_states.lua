-- A job's states, and the indexes and expiries that go with them.

local function is_live(job) return job.state == 'queued' or job.state == 'running' end

local function enlist(index, score, job)
  local text, entries = tostring(score), {}
  for i, id in ipairs(job.ids) do entries[2 * i - 1], entries[2 * i] = text, id end
  call('ZADD', index, unpack(entries))
end

local function unlist(index, job) call('ZREM', index, unpack(job.ids)) end

local function leave_state(job)
  unlist(key('jobs', job.state), job)
  if job.state == 'queued' then unlist(key('queued', job.model), job) end
end

local function enter_state(job, state)
  if job.state then leave_state(job) end
  job.state = state
  enlist(key('jobs', state), 0, job)
  save(job)
end

-- The keys that live and expire with a job's record.
local function belongings(job)
  local names = keys_of(job.small_result and 'result' or 'output', job.ids)
  for _, name in ipairs(job.state ~= 'succeeded' and keys_of('input', job.ids) or {}) do names[#names + 1] = name end
  if job.idempotency then names[#names + 1] = key('idempotency', job.idempotency) end
  return names
end

local function start_run(job)
  job.run, job.queued_at, job.deadline_at = job.run + 1, now, now + job.deadline_ms
  job.cursor, job.tasks, job.held_ms, job.triton_ms = job.rows, 0, 0, 0
  enter_state(job, 'queued')
  enlist(key('queued', job.model), now, job)
  enlist(key('deadlines'), job.deadline_at, job)
  grow_backlog(job, 1, job.rows - job.rows_done)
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
  job.deliveries = {}
  for kind in pairs(job.notify) do job.deliveries[kind] = {state = 'pending', attempts = 0} end
  for i, record in ipairs(records_of(job)) do
    for kind in pairs(job.notify) do
      local id = job.ids[i] .. '-' .. job.run .. '-' .. kind
      call('SET', key('notice', id), encode({format = FORMAT, id = id, kind = kind, attempts = 0, job = decode(record)}))
      call('ZADD', key('outbox', kind), now, id)
    end
  end
end

local function start_expiry(job)
  local time = tostring(job.expires_at)
  enlist(key('expiry'), time, job)
  for _, name in ipairs(belongings(job)) do call('PEXPIREAT', name, time) end
end

local function end_job(job, state, code, message)
  job.finished_at, job.expires_at, job.detail = now, now + job.ttl_ms, nil
  job.error = code and {code = code, message = message}
  enter_state(job, state)
  unlist(key('deadlines'), job)
  if state == 'succeeded' then call('UNLINK', unpack(keys_of('input', job.ids))) end
  start_expiry(job)
  grow_backlog(job, -1, job.rows_done - job.rows)
  count(job.model, state, #job.ids)
  if job.started_at then observe(job, 'run', now - job.started_at) end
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
