-- Job records. A script reads each one once, changes it as a table, and writes it back at its end.
--
-- A record's first line holds the fields that never change (id, bytes, metadata), and no script parses it.
-- Jobs from one submit_many call have the same second line, so they are loaded as a group: one table with
-- all their `ids`. A change to a group takes one Redis command for each index, just as for a single job.
local script = require 'script'

local STORED_NAMES = {tenant = 'owner', next_slice_at = 'cursor', slice_rows = 'pace', known_good_row = 'witness'}
local LARGEST_EVENT = 6000
local records, loaded, stored_texts, changed, events, inline_results = {}, {}, {}, {}, {}, {}

-- `ids`, their `first_lines` and `id` (the first of them) read like fields, but stay out of the JSON.
function records.new_group(fields, id)
  return setmetatable(fields, {__index = {id = id, ids = {}, first_lines = {}}})
end

function records.add_to_group(job, id, first_line)
  local number = #job.ids + 1
  job.ids[number], job.first_lines[number], loaded[id] = id, first_line, job
end

-- Adds a record to the group that has the same second line. Returns false if its format is newer than ours.
local function parse(id, text, groups)
  local cut = text:find('\n', 1, true) or 1
  local rest = text:sub(cut + 1)
  local job = groups[rest] or records.new_group(script.swap_names(cjson.decode('{' .. rest), STORED_NAMES), id)
  if job.format > script.NEWEST_FORMAT then return false end
  groups[rest], stored_texts[id] = job, text
  records.add_to_group(job, id, text:sub(1, cut))
  return job
end

-- Returns the job, or false. A record in a newer format is never changed: its text is the second result.
function records.find(id)
  if loaded[id] == nil then
    local text = redis.call('GET', script.key('job', id))
    if text and not parse(id, text, {}) then return false, text end
    loaded[id] = loaded[id] or false
  end
  return loaded[id]
end

-- Loads these jobs in groups, and returns the groups. Jobs that the script has already read are left out.
function records.find_groups(ids)
  local jobs, groups = {}, {}
  for i, text in ipairs(#ids > 0 and redis.call('MGET', unpack(script.keys('job', ids))) or {}) do
    local job = text and not loaded[ids[i]] and parse(ids[i], text, groups)
    if job and #job.ids == 1 then jobs[#jobs + 1] = job end
  end
  return jobs
end

-- Returns each job's fields, or false, only to read. They may be of any format, and a damaged record has none.
function records.peek(ids)
  local found, by_text = {}, {}
  for i, text in ipairs(redis.call('MGET', unpack(script.keys('job', ids)))) do
    local rest = text and text:sub((text:find('\n', 1, true) or 1) + 1)
    if rest and not by_text[rest] then
      local is_json, fields = pcall(cjson.decode, '{' .. rest)
      by_text[rest] = is_json and script.swap_names(fields, STORED_NAMES) or {}
    end
    found[i] = rest and by_text[rest]
  end
  return found
end

-- Spares `find` a read for each of these ids, if one command shows that none exists.
function records.check_absent(ids)
  if redis.call('EXISTS', unpack(script.keys('job', ids))) > 0 then return end
  for _, id in ipairs(ids) do loaded[id] = false end
end

function records.save(job) changed[job.id] = job end

function records.delete(job)
  redis.call('UNLINK', unpack(script.keys('job', job.ids)))
  changed[job.id] = nil
end

-- Returns the JSON of each job in the group.
function records.texts(job)
  local rest, texts = cjson.encode(script.swap_names(job, STORED_NAMES)):sub(2), {}
  script.swap_names(job, STORED_NAMES)
  for i, first_line in ipairs(job.first_lines) do texts[i] = first_line .. rest end
  return texts
end

function records.text(job) return changed[job.id] and records.texts(job)[1] or stored_texts[job.id] end

-- Tells waiting clients, at the script's end, that the job has changed.
function records.announce(job) events[job.id] = table.concat(job.ids, ' ') end

-- Sends the record and the result along with the job's event, if they fit. That saves its client a read.
function records.announce_with_result(job, result) inline_results[job.id] = #result < LARGEST_EVENT and result end

-- Sets the string key of this kind for each id, with an expiry if `expires_at` is given.
function records.set_each(kind, ids, values, expires_at)
  local time, pairs_to_set = expires_at and tostring(expires_at), {}
  for i, key in ipairs(script.keys(kind, ids)) do
    if time then
      redis.call('SET', key, values[i], 'PXAT', time)
    else
      pairs_to_set[2 * i - 1], pairs_to_set[2 * i] = key, values[i]
    end
  end
  if #pairs_to_set > 0 then redis.call('MSET', unpack(pairs_to_set)) end
end

table.insert(script.at_exit, function()
  local last_expiry, ids = {}, {}
  for _, job in pairs(changed) do
    local texts = records.texts(job)
    records.set_each('job', job.ids, texts, job.expires_at)
    local event = inline_results[job.id] and table.concat({job.id, texts[1], inline_results[job.id]}, '\0')
    if event and #event <= LARGEST_EVENT then
      redis.call('PUBLISH', script.key('events'), event)
      events[job.id] = nil
    end
    if job.expires_at then last_expiry[job.state] = math.max(last_expiry[job.state] or 0, job.expires_at) end
    if job.upload then -- A draft and its output expire with its input.
      local time = redis.call('PEXPIRETIME', script.key('input', job.id))
      for _, kind in ipairs({'job', 'output'}) do redis.call('PEXPIREAT', script.key(kind, job.id), time) end
    end
  end
  -- An index of finished jobs expires with its last job, even if no worker is left to sweep it.
  for state, time in pairs(last_expiry) do
    for _, index in ipairs({script.key('expiry'), script.key('jobs', state)}) do
      if redis.call('PEXPIRETIME', index) < time then redis.call('PEXPIREAT', index, time) end
    end
  end
  for _, event in pairs(events) do ids[#ids + 1] = event end
  if #ids > 0 then redis.call('PUBLISH', script.key('events'), table.concat(ids, ' ')) end
end)
return records
