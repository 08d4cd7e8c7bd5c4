-- What a worker does to the jobs of its task: pin them, commit their rows, hand the rest on.

local FULL_AT, MESSAGES_KEPT = 0.9, 5

-- Notes that a task has this job. Small jobs are not written at the claim, but when there is news of them.
local function note_task(task, job)
  local messages = job.messages or {}
  for _, message in ipairs(messages) do
    if message == task.claimed_by then return end
  end
  job.messages, messages[#messages + 1] = messages, task.claimed_by
  if #messages > MESSAGES_KEPT then table.remove(messages, 1) end
  if not job.started_at then
    job.started_at = math.max(task.claimed_at, job.queued_at)
    observe(job, 'wait', job.started_at - job.queued_at)
  end
  save(job)
end

local function set_running(task, job)
  note_task(task, job)
  if job.state == 'queued' then enter_state(job, 'running') end
end

-- The first commit pins a job, so one that has done nothing yet never waits for an old version.
-- Returns whether the job runs as `wanted` says.
local function pin(job, wanted)
  if not job.pin then
    job.pin = wanted
    save(job)
  end
  return job.pin.version == wanted.version and job.pin.sorted == wanted.sorted
end

local nearly_full
-- Ends a job whose results would push Redis over the top, and frees what it can.
local function fail_if_full(job)
  if nearly_full == nil then
    local used, ceiling = memory()
    nearly_full = used ~= nil and ceiling > 0 and used > FULL_AT * ceiling
  end
  if not nearly_full then return false end
  end_job(job, 'failed', 'store_full', 'Redis has no room for the results: raise its maxmemory, delete ' ..
    'finished jobs or lower their result_ttl, then ' .. (job.freed and 'submit the job again' or 'retry the job'))
  call('DEL', unpack(keys_of('output', job.ids)))
  if job.freed then call('DEL', unpack(keys_of('input', job.ids))) end
  job.done, job.rows_done, job.rows_failed, job.responses, job.witness = {}, 0, 0, nil, nil
  nearly_full = nil
  return true
end

-- `rows` is {start, stop, failed, blocks}; the blocks, as {number, start, stop}, are those it came from.
local function mark_done(task, job, rows)
  local size = rows.stop - rows.start
  job.done = with_span(job.done, rows.start, rows.stop)
  job.rows_done, job.rows_failed, job.detail = job.rows_done + size, job.rows_failed + rows.failed, nil
  -- One good row is kept, to tell a bad row from a model that has begun to fail on everything.
  if rows.failed == 0 then job.witness = job.witness or rows.start end
  clock_since(job, 'held', task.claimed_at)
  clock_since(job, 'triton', now - args.busy_ms)
  grow_backlog(job, 0, -size)
  count(job.model, 'rows', size * #job.ids)
  if rows.failed > 0 then count(job.model, 'rows_failed', rows.failed * #job.ids) end
  task.losses, task.owes = 0, task.owes and task.owes - size * #job.ids
  if job.rows_done == job.rows then
    note_task(task, job)
    job.witness = nil
    return end_job(job, 'succeeded')
  end

  set_running(task, job)
  for _, block in ipairs(rows.blocks or {}) do
    local witness = job.witness and block[2] <= job.witness and job.witness < block[3]
    if not witness and #gaps(job.done, block[2], block[3]) == 0 then
      call('HDEL', key('input', job.id), block[1])
      job.freed = true
    end
  end
  announce(job)
end

-- Lets other tasks have rows that `task` will not run. `pace` is how many rows suit one task.
local function hand_on(task, members, pace)
  local last = members[#members]
  if not last then return end
  local owner, job = owner_of(task), find_job(last[1])
  -- The tail of a single job goes back behind its cursor, to be dealt out in slices.
  if pace and members[1][1] == job.id and last[4] == job.cursor and not task.alone and task.strikes == 0 then
    owner, job.cursor, job.pace = job, last[3], pace
    save(job)
    table.remove(members)
  end
  if #members > 0 then
    local rest = new_task(task, members, owner)
    rest.alone, rest.strikes, rest.suspect = task.alone, task.strikes, task.alone and task.suspect or nil
    if class_of(rest) == 'small' then rest.created_at = task.created_at end
    offer(rest)
  end
  if owner then top_up(owner) end
end
