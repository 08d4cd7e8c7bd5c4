-- Says why a live job makes no progress. This is its status's `detail`.
local messages = require 'messages'
local permits = require 'permits'
local script = require 'script'
local states = require 'states'

local NOTICEABLE = 500
local waiting, free_permits = {}, {}

local function waits_for_its_turn(job)
  if job.state == 'queued' then return script.now - job.queued_at > NOTICEABLE end
  return job.tasks > 0 and not permits.held_for(job)
end

function waiting.reason(job)
  if not states.is_live(job) then return false end
  local reason = states.waiting_reason(job)
  if reason or not waits_for_its_turn(job) then return reason or false end
  free_permits[job.model] = free_permits[job.model] or permits.free(job.model)
  if free_permits[job.model][job.tasks > 0 and permits.SLICE or permits.SHARED] <= 0 then
    return "waiting for the model's capacity: Triton is busy with other jobs"
  end
  local oldest = redis.call('ZRANGE', script.key('sent', messages.list(job)), 0, 0, 'WITHSCORES')[2]
  return oldest and script.now - oldest > NOTICEABLE and 'waiting for a worker slot: all workers are busy' or false
end

return waiting
