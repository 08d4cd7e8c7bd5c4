-- Throughput and backlog figures, summed during a script and written once at its end.

local WINDOW, WINDOWS_KEPT, TOTALS_KEPT = 5000, 3600000, 30 * 86400000
local counts, backlog = {}, {}

-- Models outside the catalogue share the empty label, so that typos make no new series.
local function count(model, field, amount)
  local label = catalogued(model) and model or ''
  local fields = counts[label] or {}
  counts[label], fields[field] = fields, (fields[field] or 0) + amount
end

-- Histogram bucket n holds the durations up to 2^(n/2) ms.
local function observe(job, name, ms)
  local bucket = math.ceil(2 * math.log(math.max(ms, 1)) / math.log(2) - 1e-9)
  count(job.model, string.format('%s:%d', name, bucket), #job.ids)
  count(job.model, name .. '_ms', ms * #job.ids)
end

local function grow_backlog(job, jobs, rows)
  local grown = backlog[job.model] or {jobs = 0, rows = 0}
  backlog[job.model], grown.jobs, grown.rows = grown, grown.jobs + jobs * #job.ids, grown.rows + rows * #job.ids
end

local function write_figures()
  for model, grown in pairs(backlog) do
    for field, amount in pairs({jobs = grown.jobs, ['jobs:' .. model] = grown.jobs, ['rows:' .. model] = grown.rows}) do
      if amount ~= 0 and call('HINCRBY', key('backlog'), field, amount) <= 0 then
        call('HDEL', key('backlog'), field)
      end
    end
  end
  for label, fields in pairs(counts) do
    local window = key('window', math.floor(now / WINDOW) .. ':' .. label)
    for name, kept in pairs({[window] = WINDOWS_KEPT, [key('totals', label)] = TOTALS_KEPT}) do
      for field, amount in pairs(fields) do call('HINCRBY', name, field, amount) end
      call('PEXPIRE', name, kept)
    end
  end
end
