-- Adds a decoupled model's responses to their jobs' logs. A final response commits its row.
-- Arguments: task, token, pin, busy_ms, and responses, each like a piece of `commit.lua` with a `response`.
-- Returns the ids of the jobs that want no more results, or false if the lease is lost.
--
-- A log entry is 'attempt,number of the row's previous entry,piece'. A new attempt empties the old one's entries.
-- Each entry has a stamp. If Redis loses the entry and its number is used again, readers see another stamp.
local objects = require 'objects'
local progress = require 'progress'
local records = require 'records'
local script = require 'script'
local spans = require 'spans'
local states = require 'states'
local tasks = require 'tasks'

local task, ended = tasks.leased(script.args), {}
if not task then return false end

local function empty_entries(output, number)
  while number >= 0 do
    local entry = redis.call('HGET', output, 'response:' .. number)
    redis.call('HSET', output, 'response:' .. number, '')
    number = entry and tonumber(entry:match('^%d+,(-?%d+),')) or -1
  end
end

local function append(job, piece)
  local output, field, response = script.key('output', job.id), 'row:' .. piece.start, piece.response
  local row = cjson.decode(redis.call('HGET', output, field) or '{"attempt":0,"last":-1}')
  -- An earlier number is a repeat. A later one means that Redis has lost responses in a restart: the rest of
  -- that call is ignored, so the row is not committed and runs again.
  if response.number ~= (row.call == response.call and row.count or 0) then return end
  if row.call ~= response.call then
    empty_entries(output, row.last)
    row = {attempt = row.attempt + 1, call = response.call, count = 0, last = -1}
  end

  local entry = row.attempt .. ',' .. row.last .. ',' .. script.blob(piece.blob)
  row.count, row.last = response.number + 1, job.responses or 0
  job.responses = row.last + 1
  local stamp = script.time[2]
  redis.call('HSET', output, 'response:' .. row.last, entry, 'stamp:' .. row.last, stamp, field, cjson.encode(row))
  objects.note_output(job.payload, job.id, script.blob(piece.blob))
  progress.set_running(task, job)
  records.save(job)
  records.announce(job)
  if response.final then
    redis.call('HDEL', output, field)
    progress.mark_done(task, job, piece)
  end
end

for _, piece in ipairs(script.args.responses) do
  local job = states.live_run(piece.job, piece.run)
  if not (job and progress.pin(job, script.args.pin)) or progress.fail_if_full(job) then
    ended[#ended + 1] = piece.job
  elseif not spans.overlap(job.done, piece.start, piece.stop) then
    append(job, piece)
  end
end
tasks.save(task)
return ended
