-- One bounded step of a listing, newest first. Ids begin with their time, so their order is the jobs'.
-- Arguments: states, limit, and optionally before (an id), model, owner.
-- Returns {now, the id to go on from or false at the end, {record, waiting reason}...}.

local scan = (args.model or args.owner) and 500 or math.min(args.limit, 500)
local ids = {}
for _, state in ipairs(args.states) do
  local newest = args.before and '(' .. args.before or '+'
  for _, id in ipairs(call('ZRANGE', key('jobs', state), newest, '-', 'BYLEX', 'REV', 'LIMIT', 0, scan)) do
    ids[#ids + 1] = {id, state}
  end
end
table.sort(ids, function(a, b) return a[1] > b[1] end)

local reply = {now, false}
for i, listed in ipairs(ids) do
  local job = current_job(listed[1])
  if job and (job.state == listed[2] or #args.states > 1)
      and job.model == (args.model or job.model) and job.owner == (args.owner or job.owner) then
    reply[#reply + 1] = {record_of(job), is_live(job) and waiting_reason(job) or false}
  end
  if i == scan or #reply - 2 == args.limit then
    reply[2] = listed[1]
    break
  end
end
return reply
