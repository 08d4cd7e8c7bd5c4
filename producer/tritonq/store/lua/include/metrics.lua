-- Throughput and backlog counters. They are summed during a script, and written once at its end.
local catalog = require 'catalog'
local script = require 'script'

local WINDOWS_KEPT, TOTALS_KEPT = 3600000, 30 * 86400000
local metrics, counts, backlog = {WINDOW = 5000}, {}, {}

-- Models that are not in the catalog share the empty label, so that a typo makes no new series.
function metrics.label(model) return catalog.entry(model) and model or '' end

function metrics.count(model, field, amount)
  local label = metrics.label(model)
  local fields = counts[label] or {}
  counts[label], fields[field] = fields, (fields[field] or 0) + amount
end

-- Adds a duration to a histogram, whose bucket n holds the durations up to 2^(n/2) ms.
function metrics.observe(job, name, ms)
  local bucket = math.ceil(2 * math.log(math.max(ms, 1)) / math.log(2) - 1e-9)
  metrics.count(job.model, string.format('%s:%d', name, bucket), #job.ids)
  metrics.count(job.model, name .. '_ms', ms * #job.ids)
end

function metrics.add_backlog(job, jobs, rows)
  if job.upload then return end
  local added = backlog[job.model] or {jobs = 0, rows = 0}
  backlog[job.model], added.jobs, added.rows = added, added.jobs + jobs * #job.ids, added.rows + rows * #job.ids
end

function metrics.write()
  for model, added in pairs(backlog) do
    for field, amount in pairs({jobs = added.jobs, ['jobs:' .. model] = added.jobs, ['rows:' .. model] = added.rows}) do
      if amount ~= 0 and redis.call('HINCRBY', script.key('backlog'), field, amount) <= 0 then
        redis.call('HDEL', script.key('backlog'), field)
      end
    end
  end
  for label, fields in pairs(counts) do
    local window = script.key('window', math.floor(script.now / metrics.WINDOW) .. ':' .. label)
    for key, kept in pairs({[window] = WINDOWS_KEPT, [script.key('totals', label)] = TOTALS_KEPT}) do
      for field, amount in pairs(fields) do redis.call('HINCRBY', key, field, amount) end
      redis.call('PEXPIRE', key, kept)
    end
  end
  counts, backlog = {}, {}
end

table.insert(script.at_exit, metrics.write)
return metrics
