-- A model's gate: its fleet-wide permits for chunks in flight, and the tasks parked for want of one.
--
-- A `bulk` task is a slice of a large job, and leaves one permit to the `small` ones.
-- An `alone` task needs every permit. A paused gate lets one task through to try the model.

local CLASSES = {'alone', 'small', 'bulk'}
local PRIORITY_RANK = {high = 0, normal = 1e13, low = 2e13}
local WORKER_SILENCE, WAKE_PATIENCE = 10000, 5000

local function class_of(task) return task.alone and 'alone' or task.job and 'bulk' or 'small' end
local function rank_of(task) return PRIORITY_RANK[task.priority] + task.created_at end
local function parked(class, model) return key('parked', class .. ':' .. model) end

-- All of a model's permits, and those that bulk tasks may hold.
local function limits(model)
  local entry = catalogued(model)
  if not (entry and entry.fewest) then return 1, 1 end
  local learnt = tonumber(call('GET', key('limit', model))) or 0
  local limit = math.min(math.max(learnt, entry.fewest), entry.most)
  return limit, math.max(1, limit - 1)
end

-- How many tasks of one job should run at once: some on each worker, and a slot to spare.
local function count_width(model)
  local queue, workers, slots, processes = queue_of(model), 0, 0, 0
  for _, text in ipairs(call('HVALS', key('workers'))) do
    local worker = decode(text)
    if worker.queues[queue] and now - worker.seen_at < WORKER_SILENCE then
      workers, slots, processes = workers + 1, slots + worker.slots, processes + worker.processes
    end
  end
  local _, bulk_limit = limits(model)
  return math.min(bulk_limit, math.max(1, workers, math.min(slots - 1, 2 * processes)))
end

local widths = {}
local function width(model)
  widths[model] = widths[model] or count_width(model)
  return widths[model]
end

-- The permits that are due to one bulk task. It need not be a whole number.
local function bulk_share(model)
  local _, bulk_limit = limits(model)
  return bulk_limit / width(model)
end

-- The permits that a task of each class could get now.
local function room(model)
  local held = {alone = 0, small = 0, bulk = 0}
  for _, holder in ipairs(call('HVALS', key('permits', model))) do
    local class, permits = holder:match('(%a+) (%d+)')
    held[class] = held[class] + permits
  end
  local idle = held.alone + held.small + held.bulk == 0
  local pause = get_json(key('pause', model))
  if pause or held.alone > 0 then
    local trial = idle and now >= pause.over_at and 1 or 0
    return {alone = trial, small = trial, bulk = trial}
  end
  local limit, bulk_limit = limits(model)
  local free = limit - held.small - held.bulk
  local bulk_free = bulk_limit - held.bulk
  -- A bulk task waits for half its share, or a job would split into ever more tasks with one permit each.
  if held.bulk > 0 and bulk_free < bulk_share(model) / 2 then bulk_free = 0 end
  return {alone = idle and 1 or 0, small = free, bulk = math.min(free, bulk_free)}
end

local function first_parked(class, model)
  local head = call('ZRANGE', parked(class, model), 0, 0, 'WITHSCORES')
  return head[1], tonumber(head[2]) or math.huge
end

local function park(task)
  forget_message(task)
  save_task(task)
  call('ZADD', parked(class_of(task), task.model), rank_of(task), task.id)
  call('SADD', key('gates'), task.model)
end

-- Sends the best parked task that fits. Its claim wakes the next, so no message is sent in vain.
local function wake(model)
  if call('SISMEMBER', key('gates'), model) == 0 then return end
  local free, best, waiting = room(model), {rank = math.huge}, false
  for _, class in ipairs(CLASSES) do
    local id, rank = first_parked(class, model)
    waiting = waiting or id
    -- An alone task that does not fit yet holds back the tasks behind it.
    if rank < best.rank and (free[class] > 0 or class == 'alone') then
      best = {id = id, class = class, rank = rank}
    end
  end
  if not waiting then return call('SREM', key('gates'), model) end
  if not best.id or free[best.class] <= 0 then return end
  if best.rank >= (tonumber(call('GET', key('woken', model))) or math.huge) then return end

  local task, newer = find_task(best.id)
  if newer then return end
  call('ZREM', parked(best.class, model), best.id)
  if not task then return wake(model) end
  call('SET', key('woken', model), best.rank, 'PX', WAKE_PATIENCE)
  task.woken = true
  send(task, task.losses > 0)
end

-- Sends a task if the gate is open and nobody waits at it. Otherwise the task takes its place in line.
local function offer(task)
  if call('SISMEMBER', key('gates'), task.model) == 0 and room(task.model)[class_of(task)] > 0 then
    send(task, task.losses > 0)
  else
    park(task)
    wake(task.model)
  end
end
