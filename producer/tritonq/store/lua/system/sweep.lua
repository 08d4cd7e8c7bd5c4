-- Does whatever is due. Every worker calls it, but it runs at most once in EVERY milliseconds.
-- Returns how many tasks it rescued, and how many messages it sent again.
local index_repair = require 'index_repair'
local leases = require 'leases'
local messages = require 'messages'
local metrics = require 'metrics'
local permits = require 'permits'
local script = require 'script'
local tasks = require 'tasks'
local upkeep = require 'upkeep'

local EVERY, THOROUGH_EVERY, BATCH = 40, 500, 500
local OUTAGE, GRACE, MESSAGE_PATIENCE, LAST_CHANCE = 2000, 3000, 1500, 1000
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

-- A repair that takes more than one sweep goes on at each of the next.
local function repair_index(is_due, scan_turn)
  if not is_due and redis.call('EXISTS', key('repairing')) == 0 then return end
  local names = index_repair.states_to_sweep()
  if not index_repair.catch_up(names) then return redis.call('SET', key('repairing'), 1, 'PX', THOROUGH_EVERY) end
  if scan_turn then index_repair.scan(names, scan_turn) end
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
local turn = math.floor(now / THOROUGH_EVERY)
local thorough = turn ~= math.floor(last / THOROUGH_EVERY)
local expired = upkeep.unlist_expired_jobs()
index_repair.allow_for(expired)
repair_index(expired > 0 or thorough, thorough and turn)

-- If nobody has swept for a while, Redis itself may have been down, so live workers get time to renew.
if now - last > OUTAGE and redis.call('EXISTS', key('leases')) == 1 then
  redis.call('SET', key('grace'), 1, 'PX', GRACE)
end
for _, task in ipairs(redis.call('EXISTS', key('grace')) == 0 and take_due_tasks(key('leases')) or {}) do
  leases.rescue(task, 'killed, frozen or cut off from Redis', 'worker_lost')
  rescued = rescued + 1
end

for _, task in ipairs(take_due_tasks(key('delayed'))) do permits.send_or_park(task) end
upkeep.end_overdue_jobs()
for _, model in ipairs(redis.call('SMEMBERS', permits.MODELS_WITH_PARKED)) do
  if thorough then free_orphaned_permits(model) end
  permits.wake(model)
end
if thorough then
  shorten_leases_of_dead_workers()
  for _, list in ipairs(redis.call('SMEMBERS', key('lists'))) do resend_lost_messages(list) end
  leases.send_next_quarantined()
end
if math.floor(now / metrics.WINDOW) ~= math.floor(last / metrics.WINDOW) then metrics.sample() end
return {rescued, resent}
