-- Lists jobs, newest first, in bounded time. An id begins with its time, so ids sort by age.
-- Arguments: states, limit, and optionally before (an id), model and tenant.
-- Returns {now, the id to continue from or false at the end, {record, waiting reason}...}.
local records = require 'records'
local script = require 'script'
local states = require 'states'
local waiting = require 'waiting'

local args, entries = script.args, {}
local scan = (args.model or args.tenant) and 500 or math.min(args.limit, 500)
for _, state in ipairs(args.states) do
  local index, newest = script.key('jobs', state), args.before and '(' .. args.before or '+'
  for _, id in ipairs(redis.call('ZRANGE', index, newest, '-', 'BYLEX', 'REV', 'LIMIT', 0, scan)) do
    entries[#entries + 1] = {id = id, state = state}
  end
end
table.sort(entries, function(a, b) return a.id > b.id end)

local reply = {script.now, false}
for i, entry in ipairs(entries) do
  local job = states.current(entry.id)
  if job and (job.state == entry.state or #args.states > 1)
      and job.model == (args.model or job.model) and job.tenant == (args.tenant or job.tenant) then
    reply[#reply + 1] = {records.text(job), waiting.reason(job)}
  end
  if i == scan or #reply - 2 == args.limit then
    reply[2] = entry.id
    break
  end
end
return reply
