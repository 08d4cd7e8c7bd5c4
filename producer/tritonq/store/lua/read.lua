-- Reads jobs, and what they have put out. Its only write is to end a job that is past its deadline.
-- Arguments: ids, cursors (one a job, or none to read no output), holes (go on past unfinished rows),
--   settled (leave a decoupled job's responses until it has ended).
-- Returns {now, then for each job: record or false, waiting reason or false, items}. An item is
--   {cursor before, cursor after, data}; data is false if it is lost, and 1 if it is too large to
--   pass through Lua. Jobs past the size budget are left out.

local INLINE_BYTES, MOST_ITEMS = 65536, 512
local budget = 4 * 1024 * 1024

local function data_of(output, field)
  local size = call('HSTRLEN', output, field)
  budget = budget - size
  return size > INLINE_BYTES and 1 or call('HGET', output, field)
end

local function pieces(job, position)
  if job.small_result then
    return position < job.rows and {{position, job.rows, position == 0 and call('GET', key('result', job.id))}} or {}
  end
  local output, items = key('output', job.id), {}
  for _, span in ipairs(job.done) do
    if args.holes then position = math.max(position, span[1]) end
    while span[1] <= position and position < span[2] and #items < MOST_ITEMS and budget > 0 do
      local stop = tonumber(call('HGET', output, 'stop:' .. position))
      items[#items + 1] = {position, stop or span[2], stop and data_of(output, 'piece:' .. position) or false}
      position = stop or span[2]
    end
    if position < span[2] then break end
  end
  return items
end

local function responses(job, number)
  local output, items = key('output', job.id), {}
  while number < job.responses and #items < MOST_ITEMS and budget > 0 do
    items[#items + 1] = {number, number + 1, data_of(output, 'response:' .. number)}
    number = number + 1
  end
  return items
end

local reply = {now}
for i, id in ipairs(args.ids) do
  if budget <= 0 then break end
  local job, newer = current_job(id)
  local items = {}
  if job and args.cursors and not (args.settled and job.responses and is_live(job)) then
    items = (job.responses and responses or pieces)(job, args.cursors[i])
  end
  reply[i + 1] = {job and record_of(job) or newer or false, job and is_live(job) and waiting_reason(job) or false, items}
end
return reply
