-- queued | running -> failed.
-- Precondition: the lease holds, and the job's run is live and not pinned to another version.
-- Arguments: task, token, pin, failures ({job, run, code, message}).

local task = leased_task()
for _, failure in ipairs(task and args.failures or {}) do
  local job = live_run(failure.job, failure.run)
  if job and (not args.pin or pin(job, args.pin)) then
    note_task(task, job)
    clock_since(job, 'held', task.claimed_at)
    end_job(job, 'failed', failure.code, failure.message)
  end
end
