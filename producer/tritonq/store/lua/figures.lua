-- The backlog as it stands. Its only write is to end jobs past their deadline, as no worker may be up to.
-- Returns JSON: {now, slot_ms, used, ceiling, workers (how many), consumers (how many, by queue), and
--   models: {queue, jobs, rows, waiting_since, reason} for each one in the catalogue, and one for the label ''}.

local BATCH = 500

for _, id in ipairs(due(key('deadlines'), BATCH)) do current_job(id) end
-- The backlog is read below, so what that changed is written now and not at the end.
write_figures()
counts, backlog = {}, {}

local models = {}
local function label_of(model) return catalogued(model) and model or '' end

local function figures_of(model)
  local label = label_of(model)
  models[label] = models[label] or {queue = queue_of(label), jobs = 0, rows = 0, waiting_since = now}
  return models[label]
end

local function waits_since(figures, time)
  figures.waiting_since = math.min(figures.waiting_since, tonumber(time) or now)
end

figures_of('')
for _, model in ipairs(call('HKEYS', key('catalogue'))) do figures_of(model) end

local fields, stalled = call('HGETALL', key('backlog')), {}
for i = 1, #fields, 2 do
  local unit, model = fields[i]:match('^(%a+):(.*)$')
  local figures = model and figures_of(model)
  if figures then figures[unit] = figures[unit] + fields[i + 1] end
  if unit == 'jobs' then
    waits_since(figures, call('ZRANGE', key('queued', model), 0, 0, 'WITHSCORES')[2])
    stalled[model] = waiting_reason({model = model})
    figures.reason = figures.reason or stalled[model]
  end
end

-- A job stays `running` once it has started, and yet waits again while its workers or its Triton are away.
for _, id in ipairs(next(stalled) and call('ZRANGE', key('jobs', 'running'), 0, BATCH - 1) or {}) do
  local job = find_job(id)
  if job and stalled[job.model] then
    waits_since(figures_of(job.model), math.max(job.queued_at, job.held_at or 0))
  end
end

local workers, consumers = 0, {}
for _, text in ipairs(call('HVALS', key('workers'))) do
  local worker = decode(text)
  if now - worker.seen_at < WORKER_SILENCE then
    workers = workers + 1
    for queue in pairs(worker.queues) do consumers[queue] = (consumers[queue] or 0) + 1 end
  end
end

local used, ceiling = memory()
return encode({
  now = now, slot_ms = WINDOW, used = used, ceiling = ceiling,
  workers = workers, consumers = consumers, models = models,
})
