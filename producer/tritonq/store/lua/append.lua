-- Adds a decoupled model's responses to their jobs' logs. A final one commits its row.
-- Precondition, for each: as for a commit.
-- Arguments: task, token, pin, busy_ms, responses ({job, run, start, stop, failed, blocks, blob,
--   call (which call to Triton it came from), index (its place in that call), final}).
-- Returns the ids of the jobs that want no more results, or false if the lease is lost.
--
-- An entry is 'attempt,number of the row's previous entry,data'. A row's new attempt empties the old one's.

local task, ended = leased_task(), {}
if not task then return false end

local function forget(output, number)
  while number >= 0 do
    local entry = call('HGET', output, 'response:' .. number)
    call('HSET', output, 'response:' .. number, '')
    number = entry and tonumber(entry:match('^%d+,(-?%d+),')) or -1
  end
end

local function append(job, response)
  local output, field = key('output', job.id), 'row:' .. response.start
  local row = decode(call('HGET', output, field) or '{"attempt":0,"last":-1}')
  if row.call ~= response.call then
    forget(output, row.last)
    row = {attempt = row.attempt + 1, call = response.call, count = 0, last = -1}
  end
  if response.index < row.count then return end

  local entry = row.attempt .. ',' .. row.last .. ',' .. blob(response.blob)
  row.count, row.last = response.index + 1, job.responses or 0
  job.responses = row.last + 1
  call('HSET', output, 'response:' .. row.last, entry, field, encode(row))
  set_running(task, job)
  save(job)
  announce(job)
  if response.final then
    call('HDEL', output, field)
    mark_done(task, job, response)
  end
end

for _, response in ipairs(args.responses) do
  local job = live_run(response.job, response.run)
  if not (job and pin(job, args.pin)) or fail_if_full(job) then
    ended[#ended + 1] = response.job
  elseif not overlaps(job.done, response.start, response.stop) then
    append(job, response)
  end
end
save_task(task)
return ended
