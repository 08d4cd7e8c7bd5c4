-- A job's states, and the indexes and expiries that go with them.
local catalog = require 'catalog'
local job_index = require 'job_index'
local metrics = require 'metrics'
local objects = require 'objects'
local records = require 'records'
local script = require 'script'

local states, key, now = {NOTIFICATION = 'notice', SHORT_QUEUE = 4096}, script.key, script.now

function states.is_live(job) return job.state == 'queued' or job.state == 'running' end

local function add_to_index(index, score, job)
  local text, entries = tostring(score), {}
  for i, id in ipairs(job.ids) do entries[2 * i - 1], entries[2 * i] = text, id end
  redis.call('ZADD', index, unpack(entries))
end

function states.leave(job)
  redis.call('ZREM', key('jobs', job.state), unpack(job.ids))
  job_index.set(job.state, job, false)
  if job.state == 'queued' then redis.call('ZREM', key('queued', job.model), unpack(job.ids)) end
end

function states.enter(job, state)
  if job.state then states.leave(job) end
  job.state = state
  add_to_index(key('jobs', state), 0, job)
  -- A plain job in a short queue will probably have ended before anybody searches. If not, `index_repair` adds it.
  local is_plain = state == 'queued' and not (job.tenant or job.tags)
  if not is_plain or redis.call('ZCARD', key('jobs', state)) > states.SHORT_QUEUE then job_index.set(state, job, true) end
  records.save(job)
end

-- Returns the keys that live and expire with the job's record.
function states.data_keys(job)
  local keys = script.keys(job.small_result and 'result' or 'output', job.ids)
  for _, id in ipairs(job.state ~= 'succeeded' and job.ids or {}) do keys[#keys + 1] = key('input', id) end
  if job.idempotency then keys[#keys + 1] = key('idempotency', job.idempotency) end
  return keys
end

function states.start_run(job)
  job.run, job.queued_at, job.deadline_at = job.run + 1, now, now + job.deadline_ms
  job.next_slice_at, job.tasks, job.held_ms, job.triton_ms = job.rows, 0, 0, 0
  states.enter(job, 'queued')
  add_to_index(key('queued', job.model), now, job)
  add_to_index(key('deadlines'), job.deadline_at, job)
  metrics.add_backlog(job, 1, job.rows - job.rows_done)
end

-- A notification holds a copy of the record, so it is still delivered after the job is retried or gone.
local function add_notifications(job)
  job.deliveries = {}
  for kind in pairs(job.notify) do job.deliveries[kind] = {state = 'pending', attempts = 0} end
  for i, text in ipairs(records.texts(job)) do
    for kind in pairs(job.notify) do
      local id = job.ids[i] .. '-' .. job.run .. '-' .. kind
      local notification = {format = job.format, id = id, kind = kind, attempts = 0, job = cjson.decode(text)}
      redis.call('SET', key(states.NOTIFICATION, id), cjson.encode(notification))
      redis.call('ZADD', key('outbox', kind), now, id)
    end
  end
end

-- Puts the job in a final state. `row` is kept outside `error`, where released clients accept no more fields.
function states.finish(job, state, code, message, row)
  job.finished_at, job.expires_at, job.detail = now, now + job.ttl_ms, nil
  job.error, job.error_row = code and {code = code, message = message}, row and {job.run, row}
  if job.upload then -- Nobody learns of a draft's end before its submit.
    job.state, job.expires_at = state, nil
    return records.save(job)
  end
  states.enter(job, state)
  redis.call('ZREM', key('deadlines'), unpack(job.ids))
  if state == 'succeeded' then redis.call('UNLINK', unpack(script.keys('input', job.ids))) end
  local expires_at = tostring(job.expires_at)
  add_to_index(key('expiry'), expires_at, job)
  if job.idempotency or not job.small_result then -- A small result is written with its expiry.
    for _, data_key in ipairs(states.data_keys(job)) do redis.call('PEXPIREAT', data_key, expires_at) end
  end
  metrics.add_backlog(job, -1, job.rows_done - job.rows)
  metrics.count_job(job, state, 1)
  if job.started_at then metrics.observe(job, 'run', now - job.started_at) end
  if job.notify then add_notifications(job) end
  if job.payload then objects.look_after(math.min(job.ttl_ms + 1, objects.KEPT_AFTER_SUCCESS), job) end
  records.announce(job)
end

-- Ends a live job. Its tasks find out at their next claim, renewal or commit.
function states.cancel(job) states.finish(job, 'canceled', 'canceled', 'the job was canceled') end

-- Removes a job in any state. A live job is canceled first.
function states.delete(job)
  if states.is_live(job) then states.finish(job, 'canceled', 'canceled', 'the job was deleted') end
  states.leave(job)
  redis.call('ZREM', key('expiry'), unpack(job.ids))
  redis.call('UNLINK', unpack(states.data_keys(job)))
  if job.payload then objects.look_after(objects.KEPT_AFTER_DELETE, job) end
  records.delete(job)
  records.announce(job)
end

-- Returns why a live job makes no progress, if a reason is known.
function states.waiting_reason(job)
  local queue, reason, is_paused = catalog.queue(job.model), catalog.why_stopped(job.model)
  if not is_paused and redis.call('EXISTS', key('consumed', queue)) == 0 then
    return "no worker is consuming queue '" .. queue .. "': start one with `tritonq worker`"
  end
  if not reason and job.payload and redis.call('EXISTS', key('slow_store', job.payload)) == 1 then
    return 'waiting for the payload store ' .. job.payload .. ', which is slow'
  end
  return reason or job.detail
end

-- Like records.find, but first ends the job if it is past its deadline.
function states.current(id)
  local job, newer = records.find(id)
  if job and states.is_live(job) and now >= job.deadline_at then
    local reason = states.waiting_reason(job)
    states.finish(job, 'timed_out', 'deadline_exceeded',
      'not finished within its deadline of ' .. job.deadline_ms / 1000 .. ' s' .. (reason and '; ' .. reason or ''))
  end
  return job, newer
end

-- Returns the job if this run of it still wants results.
function states.live_run(id, run)
  local job = states.current(id)
  return job and job.run == run and states.is_live(job) and job
end

return states
