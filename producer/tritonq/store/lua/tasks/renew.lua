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

local function mark_running(task, runs)
  for _, job in ipairs(groups_of(runs)) do
    if states.live_run(job.id, runs[job.id]) then progress.set_running(task, job) end
  end
end

local function renew(task, lease)
  local ended = {}
  redis.call('ZADD', script.key('leases'), script.now + lease.lease_ms, task.id)
  groups_of(lease.unsent) -- One command loads them all.
  for _, runs in ipairs({lease.sent, lease.unsent}) do
    for id, run in pairs(runs) do
      if not states.live_run(id, run) then ended[#ended + 1] = id end
    end
  end
  if tonumber(lease.calls) and lease.calls < task.calls then
    leases.hold_permits(task, lease.calls)
    permits.wake(task.model)
  end
  return ended
end

-- A record is loaded only once, and a job that one task has sent may be unsent in another. So these go first.
local leased, reply = {}, {}
for i, lease in ipairs(script.args.leases) do
  leased[i] = tasks.leased(lease)
  if leased[i] then mark_running(leased[i], lease.sent) end
end
for i, lease in ipairs(script.args.leases) do reply[i] = leased[i] and renew(leased[i], lease) or false end
return reply
