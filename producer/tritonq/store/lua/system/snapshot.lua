-- Returns a `QueueSnapshot` as JSON. Its only write is to end jobs past their deadline, in case no worker is up.
local catalog = require 'catalog'
local memory = require 'memory'
local metrics = require 'metrics'
local records = require 'records'
local script = require 'script'
local states = require 'states'

local BATCH = 500
local key, now, models = script.key, script.now, {}

for _, id in ipairs(script.due(key('deadlines'), BATCH)) do states.current(id) end
metrics.write() -- The backlog is read below.

local function backlog_of(model)
  local label = metrics.label(model)
  models[label] = models[label] or {queue = catalog.queue(label), jobs = 0, rows = 0, waiting_since = now}
  return models[label]
end

local function note_wait(backlog, since) backlog.waiting_since = math.min(backlog.waiting_since, since or now) end

backlog_of('')
for _, model in ipairs(redis.call('HKEYS', catalog.KEY)) do backlog_of(model) end

local fields, stalled = redis.call('HGETALL', key('backlog')), {}
for i = 1, #fields, 2 do
  local unit, model = fields[i]:match('^(%a+):(.*)$')
  local backlog = model and backlog_of(model)
  if backlog then backlog[unit] = backlog[unit] + fields[i + 1] end
  if unit == 'jobs' then
    note_wait(backlog, redis.call('ZRANGE', key('queued', model), 0, 0, 'WITHSCORES')[2])
    stalled[model] = states.waiting_reason({model = model})
    backlog.reason = backlog.reason or stalled[model]
  end
end

-- A job stays `running` once it has started, but it is waiting again while its workers or its Triton are down.
for _, id in ipairs(next(stalled) and redis.call('ZRANGE', key('jobs', 'running'), 0, BATCH - 1) or {}) do
  local job = records.find(id)
  if job and stalled[job.model] then note_wait(backlog_of(job.model), math.max(job.queued_at, job.held_at or 0)) end
end

local workers, consumers = catalog.live_workers(), {}
for _, worker in ipairs(workers) do
  for queue in pairs(worker.queues) do consumers[queue] = (consumers[queue] or 0) + 1 end
end

local used, ceiling = memory.usage()
return cjson.encode({
  now = now, slot_ms = metrics.WINDOW, used = used, ceiling = ceiling,
  workers = #workers, consumers = consumers, models = models,
})
