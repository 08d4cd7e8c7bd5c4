-- Ends an attempt at a notice, even an overdue one that nobody has taken over.
-- Arguments: id, token, state ('delivered', 'failed', or 'pending' with delay_ms), and optionally error.

local notice = get_json(key('notice', args.id))
if not notice or notice.format > FORMAT or notice.token ~= args.token then return end

local outbox, lane = key('outbox', notice.kind), key('lane', notice.receiver)
call('ZREM', lane, notice.id)
if call('EXISTS', lane) == 0 then call('ZREM', key('lanes', notice.kind), notice.receiver) end

if args.state == 'pending' then
  notice.token = nil
  call('SET', key('notice', notice.id), encode(notice))
  call('ZADD', outbox, now + args.delay_ms, notice.id)
else
  call('DEL', key('notice', notice.id))
  call('ZREM', outbox, notice.id)
end

local job = find_job(notice.job.id)
if job and job.run == notice.job.run then
  job.deliveries[notice.kind] = {state = args.state, attempts = notice.attempts, error = args.error}
  save(job)
end
