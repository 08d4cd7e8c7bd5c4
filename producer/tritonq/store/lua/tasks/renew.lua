-- Extends a lease, even an overdue one that nobody has taken, and returns the permits no longer needed.
-- A shared task's jobs go from queued to running here.
-- Arguments: task, token, lease_ms, permits, jobs (the ids still worked on), and run (the same for all, since
--   a job shares a task only in its first run).
-- Returns the ids of the jobs that want no more results, or false if the lease is lost.
local leases = require 'leases'
local permits = require 'permits'
local progress = require 'progress'
local records = require 'records'
local script = require 'script'
local states = require 'states'
local tasks = require 'tasks'

local args, task, ended = script.args, tasks.leased(), {}
if not task then return false end
redis.call('ZADD', script.key('leases'), script.now + args.lease_ms, task.id)

for _, job in ipairs(records.find_groups(args.jobs)) do
  if states.live_run(job.id, args.run) then progress.set_running(task, job) end
end
for _, id in ipairs(args.jobs) do
  if not states.live_run(id, args.run) then ended[#ended + 1] = id end
end
if args.permits < task.permits then
  leases.hold_permits(task, args.permits)
  permits.wake(task.model)
end
return ended
