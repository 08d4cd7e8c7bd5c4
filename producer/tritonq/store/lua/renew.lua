-- Extends a lease, even an overdue one that nobody has taken, and gives back permits no longer needed.
-- Its small jobs go queued -> running.
-- Arguments: task, token, lease_ms, permits, jobs (the ids of those still worked on), run (theirs: a job
--   shares a task only in its first).
-- Returns the ids of the jobs that want no more results, or false if the lease is lost.

local task = leased_task()
if not task then return false end
call('ZADD', key('leases'), now + args.lease_ms, task.id)

for _, job in ipairs(find_alike(args.jobs)) do
  if live_run(job.id, args.run) then set_running(task, job) end
end
local ended = {}
for _, id in ipairs(args.jobs) do
  if not live_run(id, args.run) then ended[#ended + 1] = id end
end

if args.permits < task.permits then
  hold(task, args.permits)
  wake(task.model)
end
return ended
