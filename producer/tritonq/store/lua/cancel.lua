-- queued | running -> canceled. Its tasks find out at their next claim, renewal or commit.
-- Arguments: id.

local job = current_job(args.id)
if job and is_live(job) then end_job(job, 'canceled', 'canceled', 'the job was canceled') end
