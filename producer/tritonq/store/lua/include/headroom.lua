-- Decides whether Redis has room for output that is larger than the input it frees.
-- The argument `grown_bytes` is the size of all such output in this call.
--
-- Once Redis is too full to admit low-priority jobs, those that it has admitted share an allowance for their
-- output. It is half the way to the limit for normal jobs, so they cannot lock those out.
local admission = require 'admission'
local memory = require 'memory'
local script = require 'script'

local FULL_AT, OVERDRAFT_KEPT = 0.9, 600000
local headroom, used, ceiling, counted = {}, nil, nil, false

local function within_allowance(job)
  local limit = admission.byte_limit('low', job.store_bytes, ceiling)
  if used <= limit then
    redis.call('DEL', script.key('overdraft'))
    return true
  end
  local allowance = (admission.byte_limit('normal', job.store_bytes, ceiling) - limit) / 2
  local taken = (tonumber(redis.call('GET', script.key('overdraft'))) or 0)
    + math.min(script.args.grown_bytes or 0, used - limit)
  if taken > allowance then
    redis.call('PEXPIRE', script.key('overdraft'), OVERDRAFT_KEPT)
    return false
  end
  redis.call('SET', script.key('overdraft'), taken, 'PX', OVERDRAFT_KEPT)
  return true
end

-- Returns nothing if the job's output fits. Otherwise returns 'full', or 'reserved' for higher priorities.
function headroom.shortage(job)
  if counted then return end
  used, ceiling = memory.usage()
  if used and ceiling > 0 and used > FULL_AT * ceiling then return 'full' end
  if used and job.priority == 'low' and not within_allowance(job) then return 'reserved' end
  counted = true -- All the jobs of a task have one priority.
end

-- Gives the memory that a failed job has freed since `shortage` back to the allowance.
function headroom.give_back(job)
  local taken = job.priority == 'low' and tonumber(redis.call('GET', script.key('overdraft')))
  if not taken then return end
  local freed = math.max(0, used - memory.usage())
  redis.call('SET', script.key('overdraft'), math.max(0, taken - freed), 'KEEPTTL')
end

return headroom
