-- Any state -> nothing. A live job is canceled first.
-- Arguments: id.

local job = current_job(args.id)
if not job then return end
if is_live(job) then end_job(job, 'canceled', 'canceled', 'the job was deleted') end
leave_state(job)
unlist(key('expiry'), job)
call('UNLINK', key('job', job.id), unpack(belongings(job)))
changed[job.id] = nil
announce(job)
