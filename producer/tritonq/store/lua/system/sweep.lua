-- Does whatever is due. Every worker calls it, but it runs at most once in EVERY milliseconds.
-- Returns how many tasks it rescued, and how many messages it sent again.
local leases = require 'leases'
local messages = require 'messages'
local permits = require 'permits'
local records = require 'records'
local script = require 'script'
local states = require 'states'
local tasks = require 'tasks'

local EVERY, THOROUGH_EVERY, BATCH = 40, 500, 500
local OUTAGE, GRACE, MESSAGE_PATIENCE, LAST_CHANCE = 2000, 3000, 1500, 1000
local OVERDUE_BATCH, MOST_OVERDUE_BATCHES, MOST_OVERDUE_GROUPS = 100, 10, 100
local key, now, rescued, resent = script.key, script.now, 0, 0

local function take_due_tasks(index)
  local due = {}
  for _, id in ipairs(script.due(index, BATCH)) do
    local task, newer = tasks.find(id)
    if not newer then redis.call('ZREM', index, id) end
    due[#due + 1] = task
  end
  return due
end

-- A killed process loses its subscription at once. One that has lost only that renews its leases in time.
local function shorten_leases_of_dead_workers()
  local listeners = {}
  for _, id in ipairs(redis.call('ZRANGE', key('leases'), now + LAST_CHANCE, '+inf', 'BYSCORE')) do
    local task = tasks.find(id)
    local holder = task and task.token and task.token:match('@(.+)')
    if holder then
      listeners[holder] = listeners[holder] or redis.pcall('PUBLISH', key('alive', holder), '')
      if listeners[holder] == 0 then redis.call('ZADD', key('leases'), now + LAST_CHANCE, id) end
    end
  end
end

-- This takes a few milliseconds however many jobs are overdue, so that new jobs are served between sweeps.
local function end_overdue_jobs()
  local groups = 0
  for _ = 1, MOST_OVERDUE_BATCHES do
    local ids = script.due(key('deadlines'), OVERDUE_BATCH)
    groups = groups + #records.find_groups(ids)
    for _, id in ipairs(ids) do
      local job, newer = states.current(id)
      if not job and not newer then redis.call('ZREM', key('deadlines'), id) end
      -- A worker of an earlier release leaves a draft without its expiry, and a save restores that.
      if job and job.upload then records.save(job) end
    end
    if #ids < OVERDUE_BATCH or groups >= MOST_OVERDUE_GROUPS then return end
  end
end

local function unlist_expired_jobs()
  local ids = script.due(key('expiry'), 4 * BATCH)
  if #ids == 0 then return end
  for _, index in ipairs({'expiry', 'jobs:succeeded', 'jobs:failed', 'jobs:canceled', 'jobs:timed_out'}) do
    redis.call('ZREM', key(index), unpack(ids))
  end
end

-- A Celery list is first in, first out, so a task that was sent before its oldest message has left it.
-- If no claim follows, the message was lost. A task that is still in the list is left alone.
local function resend_lost_messages(list)
  local oldest = redis.call('LINDEX', key('celery', list), -1)
  local sent_at = oldest and oldest:match('"sent_at": ?(%d+)')
  local before = sent_at and '(' .. sent_at or '+inf'
  for _, id in ipairs(redis.call('ZRANGE', key('sent', list), '-inf', before, 'BYSCORE', 'LIMIT', 0, BATCH)) do
    local task, newer = tasks.find(id)
    if not task then
      if not newer then redis.call('ZREM', key('sent', list), id) end
    elseif not task.missing_since then
      task.missing_since = now
      tasks.save(task)
    elseif now - task.missing_since >= MESSAGE_PATIENCE then
      messages.send(task, true)
      resent = resent + 1
    end
  end
  if redis.call('EXISTS', key('sent', list)) == 0 then redis.call('SREM', key('lists'), list) end
end

local function free_orphaned_permits(model)
  for _, id in ipairs(redis.call('HKEYS', key('permits', model))) do
    if not redis.call('ZSCORE', key('leases'), id) then redis.call('HDEL', key('permits', model), id) end
  end
end

local last = tonumber(redis.call('GET', key('swept'))) or 0
if math.abs(now - last) < EVERY then return {0, 0} end
redis.call('SET', key('swept'), now, 'PX', 60000)
-- If nobody has swept for a while, Redis itself may have been down, so live workers get time to renew.
if now - last > OUTAGE and redis.call('EXISTS', key('leases')) == 1 then
  redis.call('SET', key('grace'), 1, 'PX', GRACE)
end
for _, task in ipairs(redis.call('EXISTS', key('grace')) == 0 and take_due_tasks(key('leases')) or {}) do
  leases.rescue(task, 'killed, frozen or cut off from Redis', 'worker_lost')
  rescued = rescued + 1
end

for _, task in ipairs(take_due_tasks(key('delayed'))) do permits.send_or_park(task) end
end_overdue_jobs()
unlist_expired_jobs()
local thorough = math.floor(now / THOROUGH_EVERY) ~= math.floor(last / THOROUGH_EVERY)
for _, model in ipairs(redis.call('SMEMBERS', permits.MODELS_WITH_PARKED)) do
  if thorough then free_orphaned_permits(model) end
  permits.wake(model)
end
if thorough then
  shorten_leases_of_dead_workers()
  for _, list in ipairs(redis.call('SMEMBERS', key('lists'))) do resend_lost_messages(list) end
  leases.send_next_quarantined()
end
return {rescued, resent}
