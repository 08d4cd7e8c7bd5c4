-- Does whatever is due. Every worker calls it, and one call in each short while gets to work.
-- Returns how many tasks it rescued, and how many messages it sent again.

local EVERY, SLOW_EVERY, BATCH = 40, 500, 500
local OUTAGE, GRACE, MESSAGE_PATIENCE = 2000, 3000, 4000
local rescued, resent = 0, 0

local function due_tasks(zset)
  local tasks = {}
  for _, id in ipairs(due(zset, BATCH)) do
    local task, newer = find_task(id)
    if not newer then call('ZREM', zset, id) end
    tasks[#tasks + 1] = task
  end
  return ipairs(tasks)
end

local function rescue_tasks()
  for _, task in due_tasks(key('leases')) do
    rescue(task, 'killed, frozen or cut off from Redis')
    rescued = rescued + 1
  end
end

local function end_overdue_jobs()
  for _, id in ipairs(due(key('deadlines'), BATCH)) do
    local job, newer = current_job(id)
    if not job and not newer then call('ZREM', key('deadlines'), id) end
  end
end

local function unlist_expired_jobs()
  local ids = due(key('expiry'), 4 * BATCH)
  if #ids == 0 then return end
  for _, index in ipairs({'expiry', 'jobs:succeeded', 'jobs:failed', 'jobs:canceled', 'jobs:timed_out'}) do
    call('ZREM', key(index), unpack(ids))
  end
end

-- A list is first in, first out, so a task sent before the list's oldest message has left it.
-- If no claim follows, the message is gone. A task that merely waits its turn is left alone.
local function resend_vanished(list)
  local oldest = call('LINDEX', key('celery', list), -1)
  local sent_at = oldest and oldest:match('"sent_at": ?(%d+)')
  local before = sent_at and '(' .. sent_at or '+inf'
  for _, id in ipairs(call('ZRANGE', key('sent', list), '-inf', before, 'BYSCORE', 'LIMIT', 0, BATCH)) do
    local task, newer = find_task(id)
    if not task then
      if not newer then call('ZREM', key('sent', list), id) end
    elseif not task.missing_since then
      task.missing_since = now
      save_task(task)
    elseif now - task.missing_since >= MESSAGE_PATIENCE then
      send(task, true)
      resent = resent + 1
    end
  end
  if call('EXISTS', key('sent', list)) == 0 then call('SREM', key('lists'), list) end
end

local function free_orphaned_permits(model)
  for _, id in ipairs(call('HKEYS', key('permits', model))) do
    if not call('ZSCORE', key('leases'), id) then call('HDEL', key('permits', model), id) end
  end
end

local last = tonumber(call('GET', key('swept'))) or 0
if math.abs(now - last) < EVERY then return {0, 0} end
call('SET', key('swept'), now, 'PX', 60000)
-- After a silence it may be Redis that was away, so living workers get time to renew.
if now - last > OUTAGE then call('SET', key('grace'), 1, 'PX', GRACE) end
if call('EXISTS', key('grace')) == 0 then rescue_tasks() end

for _, task in due_tasks(key('delayed')) do offer(task) end
end_overdue_jobs()
unlist_expired_jobs()
local slow_turn = math.floor(now / SLOW_EVERY) ~= math.floor(last / SLOW_EVERY)
for _, model in ipairs(call('SMEMBERS', key('gates'))) do
  if slow_turn then free_orphaned_permits(model) end
  wake(model)
end
if slow_turn then
  for _, list in ipairs(call('SMEMBERS', key('lists'))) do resend_vanished(list) end
  admit_suspect()
end
return {rescued, resent}
