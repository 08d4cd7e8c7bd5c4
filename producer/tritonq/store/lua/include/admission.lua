-- Decides whether to accept a job. The argument `limits` holds backlog_jobs and, optionally, store_bytes.
local memory = require 'memory'
local records = require 'records'
local script = require 'script'
local tenant_limits = require 'tenant_limits'

-- Low-priority jobs stop short of each limit and high-priority jobs may pass it, so they are never locked out.
local LIMIT_FACTOR = {low = 0.8, normal = 1, high = 1.1}
local ADMIT_UP_TO, RECORD_BYTES = 0.7, 1024
local CACHE_MS, AMPLE_BYTES = 20, 128 * 1024 * 1024
local admission, key, limits = {}, script.key, script.args.limits

-- Returns the bytes that uploads in progress have yet to write.
local function reserved_bytes()
  local bytes, uploads = 0, redis.call('HGETALL', key('uploads'))
  for i = 1, #uploads, 2 do
    local upload, fields = cjson.decode(uploads[i + 1]), redis.call('HLEN', key('input', uploads[i]))
    if fields == 0 then
      redis.call('HDEL', key('uploads'), uploads[i])
    else
      bytes = bytes + upload.bytes * math.max(0, 1 - fields / upload.fields)
    end
  end
  return bytes
end

-- Returns how full Redis may be for a job of this priority to be admitted. `store_bytes` is optional.
function admission.byte_limit(priority, store_bytes, ceiling)
  return math.floor(LIMIT_FACTOR[priority] * (store_bytes or ceiling > 0 and ADMIT_UP_TO * ceiling or math.huge))
end

-- Returns the bytes taken, and Redis's ceiling. INFO costs as much as the rest of a submit, so its answer is
-- cached briefly, while Redis has more room than submits could fill in that time.
local function measure_usage(bytes)
  local cached = script.get_json(key('memory'))
  if cached and cached.taken + bytes + AMPLE_BYTES < admission.byte_limit('low', limits.store_bytes, cached.ceiling) then
    return cached.taken, cached.ceiling
  end
  local used, ceiling = memory.usage()
  local taken = (used or 0) + reserved_bytes()
  redis.call('SET', key('memory'), cjson.encode({taken = taken, ceiling = ceiling or 0}), 'PX', CACHE_MS)
  return taken, ceiling or 0
end

local usage = {}
-- A job's priority does not stretch its tenant's limit, since the tenant chooses the priority.
local function backlog_refusal(job, priority, rows)
  usage.jobs = usage.jobs or tonumber(redis.call('HGET', key('backlog'), 'jobs')) or 0
  local most_jobs = math.ceil(limits.backlog_jobs * LIMIT_FACTOR[priority])
  local refusal = job.tenant and tenant_limits.refusal(job.tenant, rows)
  return refusal or usage.jobs >= most_jobs and {outcome = 'backlog_full', limit = most_jobs} or nil
end

local function count_in(job, rows)
  usage.jobs = usage.jobs + 1
  if job.tenant then tenant_limits.count_in(job.tenant, rows) end
end

-- Returns a `Refusal` if there is no room for a new job. Otherwise counts it in, and returns nothing.
function admission.refusal(job, bytes, rows)
  if not usage.bytes then -- All the jobs of a call have one priority.
    local taken, ceiling = measure_usage(bytes)
    usage.bytes, usage.most_bytes = taken, admission.byte_limit(job.priority, limits.store_bytes, ceiling)
  end
  local most_bytes = usage.most_bytes
  if bytes > most_bytes then return {outcome = 'too_large', limit = most_bytes, size = bytes} end
  local refusal = backlog_refusal(job, job.priority, rows or 0)
  if refusal then return refusal end
  if usage.bytes + bytes > most_bytes then return {outcome = 'memory_full', limit = most_bytes} end
  usage.bytes = usage.bytes + bytes + RECORD_BYTES
  count_in(job, rows or 0)
end

-- Returns a `Refusal` if there is no room to retry the job, which is a group of one. Otherwise counts it in,
-- and lowers its priority and its result_ttl to its tenant's limits, which may be newer than the job.
function admission.retry_refusal(job)
  local most = job.tenant and tenant_limits.of(job.tenant) or {}
  local priority, rows = job.priority, job.rows - job.rows_done
  if most.priority and LIMIT_FACTOR[priority] > LIMIT_FACTOR[most.priority] then priority = most.priority end
  local refusal = backlog_refusal(job, priority, rows)
  if refusal then return refusal end
  if priority == 'low' then job.store_bytes = job.store_bytes or limits.store_bytes end
  job.priority, job.ttl_ms = priority, math.min(job.ttl_ms, most.ttl_ms or math.huge)
  count_in(job, rows)
end

-- Returns {outcome, id} if a stored job has the same id or idempotency key as the new one. A draft is no job.
function admission.duplicate(new)
  local id = new.idempotency and redis.call('GET', key('idempotency', new.idempotency))
  local job, newer = records.find(id or new.id)
  if newer then return {outcome = 'newer', id = id or new.id} end
  return job and not job.upload and {outcome = job.fingerprint == new.fingerprint and 'stored' or 'conflict', id = job.id}
end

return admission
