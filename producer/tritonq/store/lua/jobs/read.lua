-- Reads jobs and their output. Its only write is to end a job that is past its deadline.
-- Arguments: ids, cursors (one for each job), and the fields of `ReadMode`: pieces, responses, skip_gaps.
-- Returns {now, then for each job {record or false, waiting reason or false, items, checksums}}, and leaves
--   out the jobs that do not fit in the reply. An item is {cursor before, cursor after, data}. Its data is
--   false if it is missing or too large to pass through Lua. If responses were read, the checksums are those
--   of the response before the cursor and of the last one read.
local records = require 'records'
local script = require 'script'
local states = require 'states'
local waiting = require 'waiting'

local SMALL_BYTES, MOST_ITEMS = 65536, 512
local args, bytes_left = script.args, 4 * 1024 * 1024

local function small_data(output, field)
  local size = redis.call('HSTRLEN', output, field)
  bytes_left = bytes_left - size
  return size <= SMALL_BYTES and redis.call('HGET', output, field)
end

local function pieces(job, position)
  if job.small_result then
    local result = position == 0 and redis.call('GET', script.key('result', job.id))
    return position < job.rows and {{position, job.rows, result}} or {}
  end
  local output, items = script.key('output', job.id), {}
  for _, span in ipairs(job.done) do
    if args.skip_gaps then position = math.max(position, span[1]) end
    while span[1] <= position and position < span[2] and #items < MOST_ITEMS and bytes_left > 0 do
      local stop = tonumber(redis.call('HGET', output, 'stop:' .. position))
      items[#items + 1] = {position, stop or span[2], stop and small_data(output, 'piece:' .. position) or false}
      position = stop or span[2]
    end
    if position < span[2] then break end
  end
  return items
end

-- Returns '' for a response that has been emptied. Of a large one, only the size counts.
local function checksum(job, number)
  if number >= job.responses then return 'missing' end
  local output, field = script.key('output', job.id), 'response:' .. number
  local size = redis.call('HSTRLEN', output, field)
  return size == 0 and '' or size > SMALL_BYTES and tostring(size) or redis.sha1hex(redis.call('HGET', output, field))
end

local function responses(job, first)
  local output, items, number = script.key('output', job.id), {}, first
  while number < job.responses and #items < MOST_ITEMS and bytes_left > 0 do
    items[#items + 1] = {number, number + 1, small_data(output, 'response:' .. number)}
    number = number + 1
  end
  return items, {checksum(job, first - 1), checksum(job, number - 1)}
end

local reply = {script.now}
for i, id in ipairs(args.ids) do
  if bytes_left <= 0 then break end
  local job, newer = states.current(id)
  if job then
    local live, when = states.is_live(job), job.responses and args.responses or args.pieces
    local items, checksums = {}, nil
    if when == 'always' or (when == 'at_end' and not live) then
      items, checksums = (job.responses and responses or pieces)(job, args.cursors[i])
    end
    reply[i + 1] = {records.text(job), waiting.reason(job), items, checksums or {}}
  else
    reply[i + 1] = {newer or false, false, {}, {}}
  end
end
return reply
