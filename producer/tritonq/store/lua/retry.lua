-- failed | canceled | timed_out -> queued, as a new run that owes only the uncommitted rows.
-- Arguments: id, run (the run that ended, so that a repeat of this call does nothing), limits.
-- Returns {outcome}: 'stored', or a refusal.

local job = current_job(args.id)
if job and job.run == args.run and not is_live(job) and job.state ~= 'succeeded' then
  local refused = refusal(job.priority, 0)
  if refused and refused.outcome == 'backlog_full' then return encode(refused) end

  for _, name in ipairs(belongings(job)) do call('PERSIST', name) end
  unlist(key('expiry'), job)
  job.started_at, job.finished_at, job.expires_at, job.error, job.pace, job.deliveries = nil
  if job.rows_done == 0 and not job.responses then job.pin = nil end
  start_run(job)
  offer(new_task(job, {{job.id, job.run, 0, job.rows}}, job))
  announce(job)
end
return encode({outcome = 'stored'})
