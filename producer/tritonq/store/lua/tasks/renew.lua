-- Extends leases, even overdue ones that nobody has taken, and returns the permits no longer needed.
-- A shared task's jobs go from queued to running here.
-- Arguments: leases (`Renewal`s).
-- Returns for each the ids of the jobs that want no more results, or false if the lease is lost.
local leases = require 'leases'
local permits = require 'permits'
local progress = require 'progress'
local records = require 'records'
local script = require 'script'
local states = require 'states'
local tasks = require 'tasks'

local function groups_of(runs)
  local ids = {}
  for id in pairs(runs) do ids[#ids + 1] = id end
  return records.find_groups(ids)
end

local function renew(lease)
  local task, ended = tasks.leased(lease), {}
  if not task then return false end
  redis.call('ZADD', script.key('leases'), script.now + lease.lease_ms, task.id)
  for _, job in ipairs(groups_of(lease.sent)) do
    if states.live_run(job.id, lease.sent[job.id]) then progress.set_running(task, job) end
  end
  groups_of(lease.unsent)
  for _, runs in ipairs({lease.sent, lease.unsent}) do
    for id, run in pairs(runs) do
      if not states.live_run(id, run) then ended[#ended + 1] = id end
    end
  end
  if lease.calls < task.calls then
    leases.hold_permits(task, lease.calls)
    permits.wake(task.model)
  end
  return ended
end

local reply = {}
for i, lease in ipairs(script.args.leases) do reply[i] = renew(lease) end
return reply
