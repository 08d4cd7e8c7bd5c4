-- Leases due notices to a courier, taking the receivers in turn, and counts an attempt for each.
-- Arguments: kind, courier, token (a repeat with it gets the same notices), lease_ms,
--   room (notices in all), share (for one receiver), busy (receiver to notices that the courier has).
-- Returns {now, notice...}.
--
-- A notice waits in the outbox until it is due or its lease ends, and then in its receiver's lane.
-- So the backlog of a slow receiver stands in nobody else's way.

local SORTED_AT_ONCE = 200
local outbox, lanes, receipt = key('outbox', args.kind), key('lanes', args.kind), key('courier', args.courier)
local reply, ids = {now}, {}

local earlier = get_json(receipt)
if earlier and earlier.token == args.token then
  for _, id in ipairs(earlier.ids) do
    local notice = get_json(key('notice', id))
    if notice and notice.token == args.token then reply[#reply + 1] = encode(notice) end
  end
  return reply
end

local function receiver_of(notice)
  if notice.kind ~= 'webhook' then return notice.kind end
  local authority = notice.job.notify.webhook:match('//([^/?#]*)')
  return redis.sha1hex(authority:match('[^@]*$'):lower())
end

-- The notice, unless it is gone or in a newer format. That one stays due, behind the others.
local function usable(id)
  local notice = get_json(key('notice', id))
  if not notice or notice.format <= FORMAT then return notice end
  call('ZADD', outbox, now, id)
end

local function lease(notice, receiver)
  notice.token, notice.receiver, notice.attempts = args.token, receiver, notice.attempts + 1
  local text = encode(notice)
  call('SET', key('notice', notice.id), text)
  call('ZADD', outbox, now + args.lease_ms, notice.id)
  reply[#reply + 1], ids[#ids + 1] = text, notice.id

  local job = find_job(notice.job.id)
  if job and job.run == notice.job.run then
    job.deliveries[notice.kind].attempts = notice.attempts
    save(job)
  end
end

for _, id in ipairs(due(outbox, SORTED_AT_ONCE)) do
  call('ZREM', outbox, id)
  local notice = usable(id)
  if notice then
    local receiver = receiver_of(notice)
    call('ZADD', key('lane', receiver), now, id)
    call('ZADD', lanes, 'NX', now, receiver)
  end
end

-- The receivers that were served longest ago come first, and enough of them to get past the busy ones.
local looked_at = args.room
for _ in pairs(args.busy) do looked_at = looked_at + 1 end
for _, receiver in ipairs(call('ZRANGE', lanes, 0, looked_at)) do
  local lane = key('lane', receiver)
  for _ = 1, math.min(args.share - (args.busy[receiver] or 0), args.room - #ids) do
    local id = call('ZPOPMIN', lane)[1]
    if not id then break end
    local notice = usable(id)
    if notice then lease(notice, receiver) end
    call('ZADD', lanes, now, receiver)
  end
  if call('EXISTS', lane) == 0 then call('ZREM', lanes, receiver) end
end

if #ids > 0 then call('SET', receipt, encode({token = args.token, ids = ids}), 'PX', args.lease_ms) end
return reply
