-- Whether Redis has room for more. `args.limits` is {backlog_jobs, store_bytes}.

-- Low-priority work stops short of each limit and high-priority work may pass it, so it is never locked out.
local SHARE = {low = 0.8, normal = 1, high = 1.1}
local ADMIT_UP_TO, RECORD_BYTES = 0.7, 1024
local MOMENT, AMPLE_BYTES = 20, 128 * 1024 * 1024

-- What the uploads in progress have yet to write.
local function reserved_bytes()
  local bytes, uploads = 0, call('HGETALL', key('uploads'))
  for i = 1, #uploads, 2 do
    local upload, fields = decode(uploads[i + 1]), call('HLEN', key('input', uploads[i]))
    if fields == 0 then
      call('HDEL', key('uploads'), uploads[i])
    else
      bytes = bytes + upload.bytes * math.max(0, 1 - fields / upload.fields)
    end
  end
  return bytes
end

local function store_limit(ceiling)
  return args.limits.store_bytes or (ceiling > 0 and ADMIT_UP_TO * ceiling) or math.huge
end

-- The bytes taken, and the limit. Asking Redis costs as much as the rest of a submit, so while
-- there is more room than a moment's submits could fill, the answer is kept for that moment.
local function measure_space(bytes)
  local recent = get_json(key('memory'))
  if recent and recent.taken + bytes + AMPLE_BYTES < SHARE.low * store_limit(recent.ceiling) then
    return recent.taken, store_limit(recent.ceiling)
  end
  local used, ceiling = memory()
  local taken = (used or 0) + reserved_bytes()
  call('SET', key('memory'), encode({taken = taken, ceiling = ceiling or 0}), 'PX', MOMENT)
  return taken, store_limit(ceiling or 0)
end

local space
-- Takes room for one job. Otherwise returns {outcome, limit}.
local function refusal(priority, bytes)
  if not space then
    space = {jobs = tonumber(call('HGET', key('backlog'), 'jobs')) or 0}
    space.bytes, space.limit = measure_space(bytes)
  end
  local most_jobs = math.ceil(args.limits.backlog_jobs * SHARE[priority])
  local most_bytes = math.floor(space.limit * SHARE[priority])
  if bytes > most_bytes then return {outcome = 'too_large', limit = most_bytes} end
  if space.jobs >= most_jobs then return {outcome = 'backlog_full', limit = most_jobs} end
  if space.bytes + bytes > most_bytes then return {outcome = 'memory_full', limit = most_bytes} end
  space.jobs, space.bytes = space.jobs + 1, space.bytes + bytes + RECORD_BYTES
end

-- The earlier job that a submit repeats, as {outcome, id}.
local function repeated(new)
  local id = new.idempotency and call('GET', key('idempotency', new.idempotency))
  local job, newer = find_job(id or new.id)
  if newer then return {outcome = 'newer', id = id} end
  return job and {outcome = job.fingerprint == new.fingerprint and 'stored' or 'conflict', id = job.id}
end
