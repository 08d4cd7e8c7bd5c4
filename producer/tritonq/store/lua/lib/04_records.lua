-- Job records: read once a script, changed as tables, and written back at its end.
--
-- A record's first line is the job's own (id, bytes, metadata). It never changes, so no script parses it.
-- Small jobs that were submitted together agree in all the rest. One table then stands for all of them,
-- and whatever is done to it is done to each of its `ids`, in the same few commands as for one job.

local loaded, as_read, changed, announced = {}, {}, {}, {}

-- `ids`, their `first_lines` and `id` (the first of them) read as fields, and stay out of the table's JSON.
local function as_job(fields, id)
  return setmetatable(fields, {__index = {id = id, ids = {}, first_lines = {}}})
end

local function stand_for(job, id, first_line)
  local number = #job.ids + 1
  job.ids[number], job.first_lines[number], loaded[id] = id, first_line, job
end

-- The job, or false if its record is in a newer format. It joins the one in `alike` that it agrees with.
local function load_job(id, text, alike)
  local cut = text:find('\n', 1, true) or 1
  local rest = text:sub(cut + 1)
  local job = alike[rest] or as_job(decode('{' .. rest), id)
  if job.format > FORMAT then return false end
  alike[rest], as_read[id] = job, text
  stand_for(job, id, text:sub(1, cut))
  return job
end

-- The job, or false. A record in a newer format is never touched: it comes second, as text.
local function find_job(id)
  if loaded[id] == nil then
    local text = call('GET', key('job', id))
    if text and not load_job(id, text, {}) then return false, text end
    loaded[id] = loaded[id] or false
  end
  return loaded[id]
end

-- A table for each set of these jobs that are alike. It leaves out any that the script has read before.
local function find_alike(ids)
  local jobs, alike = {}, {}
  for i, text in ipairs(#ids > 0 and call('MGET', unpack(keys_of('job', ids))) or {}) do
    local job = text and not loaded[ids[i]] and load_job(ids[i], text, alike)
    if job and #job.ids == 1 then jobs[#jobs + 1] = job end
  end
  return jobs
end

local function save(job) changed[job.id] = job end
local function announce(job) announced[job.id] = table.concat(job.ids, ' ') end

local function records_of(job)
  local rest, records = encode(job):sub(2), {}
  for i, first_line in ipairs(job.first_lines) do records[i] = first_line .. rest end
  return records
end

local function record_of(job) return changed[job.id] and records_of(job)[1] or as_read[job.id] end

-- Sets the string of this kind for each id, until `expires_at` or for good.
local function set_each(kind, ids, values, expires_at)
  local time, words = expires_at and tostring(expires_at), {}
  for i, name in ipairs(keys_of(kind, ids)) do
    if time then call('SET', name, values[i], 'PXAT', time) else words[2 * i - 1], words[2 * i] = name, values[i] end
  end
  if #words > 0 then call('MSET', unpack(words)) end
end

-- An index of finished jobs goes with its last job, even with no worker left to sweep it.
local function extend_indexes()
  local latest = {}
  for _, job in pairs(changed) do
    if job.expires_at then latest[job.state] = math.max(latest[job.state] or 0, job.expires_at) end
  end
  for state, time in pairs(latest) do
    for _, index in ipairs({key('expiry'), key('jobs', state)}) do
      if call('PEXPIRETIME', index) < time then call('PEXPIREAT', index, time) end
    end
  end
end

local function write_jobs()
  for _, job in pairs(changed) do set_each('job', job.ids, records_of(job), job.expires_at) end
  extend_indexes()
  local news = {}
  for _, ids in pairs(announced) do news[#news + 1] = ids end
  if #news > 0 then call('PUBLISH', key('events'), table.concat(news, ' ')) end
end
