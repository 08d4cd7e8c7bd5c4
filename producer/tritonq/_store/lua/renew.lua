-- Extends a lease, even an overdue one that nobody has taken, and gives back permits no longer needed.
-- Its small jobs go queued -> running.
-- Arguments: task, token, lease_ms, permits, jobs ({id, run} of those still worked on).
-- Returns the ids of the jobs that want no more results, or false if the lease is lost.

local task = leased_task()
if not task then return false end
call('ZADD', key('leases'), now + args.lease_ms, task.id)
if args.permits < task.permits then
  hold(task, args.permits)
  wake(task.model)
end

local ended = {}
for _, member in ipairs(args.jobs) do
  local job = live_run(member[1], member[2])
  if job then set_running(task, job) else ended[#ended + 1] = member[1] end
end
return ended
