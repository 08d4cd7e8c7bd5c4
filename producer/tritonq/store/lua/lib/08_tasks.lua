-- Tasks. A task's members are spans of jobs' rows: {job id, run, start, stop}.
--
-- Every position of a live job is committed, or in exactly one task, or at or past the job's cursor.

local QUARANTINE_AFTER, GIVE_UP_AFTER = 2, 4
local MOST_WORDS = 4000  -- Lua unpacks no more than 8,000.

local function add_members(id, members)
  local texts = {}
  for i, member in ipairs(members) do texts[i] = string.format('%s %d %d %d', unpack(member)) end
  for i = 1, #texts, MOST_WORDS do
    call('RPUSH', key('members', id), unpack(texts, i, math.min(#texts, i + MOST_WORDS - 1)))
  end
end

-- What a task still owes: its live members, less their committed rows and the spans in `others`.
local function owed(task, others)
  local excluded, members = {}, {}
  for _, member in ipairs(others or {}) do
    local job = find_job(member[1])
    if job then excluded[job.id] = with_span(excluded[job.id] or job.done, member[3], member[4]) end
  end
  for _, text in ipairs(call('LRANGE', key('members', task.id), 0, -1)) do
    local id, run, start, stop = text:match('(%S+) (%d+) (%d+) (%d+)')
    local job = live_run(id, tonumber(run))
    for _, gap in ipairs(job and gaps(excluded[id] or job.done, tonumber(start), tonumber(stop)) or {}) do
      members[#members + 1] = {id, job.run, gap[1], gap[2]}
    end
  end
  return members
end

local function replace_members(task, members)
  call('DEL', key('members', task.id))
  add_members(task.id, members)
end

-- A task that nobody has been told of yet. `like` is a job or a task; `owner` makes it a bulk task.
local function new_task(like, members, owner)
  local task = {
    format = FORMAT, id = new_id(), model = like.model, priority = like.priority, request = like.request,
    created_at = now, strikes = 0, losses = 0,
  }
  if owner then
    task.job, task.run, owner.tasks = owner.id, owner.run, owner.tasks + 1
    save(owner)
  end
  add_members(task.id, members)
  return task
end

local function owner_of(task) return task.job and live_run(task.job, task.run) end

-- Keeps enough slices of a large job in the queue for the workers that are up.
local function top_up(job)
  if job.cursor == job.rows then return end
  local wanted = width(job.model)
  local cuts = job.sequences and decode(call('HGET', key('input', job.id), 'cuts') or '[]') or {}
  while job.tasks < wanted do
    local gap = gaps(job.done, job.cursor, job.rows)[1]
    if not gap then return end
    local stop = gap[1] + job.pace
    for _, cut in ipairs(cuts) do
      if cut >= stop then stop = cut break end
    end
    job.cursor = math.min(stop, gap[2])
    offer(new_task(job, {{job.id, job.run, gap[1], job.cursor}}, job))
  end
end

-- Stops counting a task among its job's slices, so that the job deals out another.
local function uncount(task)
  local owner = not task.uncounted and owner_of(task)
  if not owner then return end
  task.uncounted, owner.tasks = true, owner.tasks - 1
  save(owner)
  top_up(owner)
end

-- A job whose task is short of permits puts another in line, ahead of jobs of lower priority.
local function hold(task, permits)
  task.permits = permits
  call('HSET', key('permits', task.model), task.id, class_of(task) .. ' ' .. permits)
  if class_of(task) == 'bulk' and permits < math.floor(bulk_share(task.model)) then uncount(task) end
  save_task(task)
end

-- Tasks that may kill a worker or Triton run one at a time in the whole fleet, so that a killer dies alone.
local function quarantine_taken()
  local holder = call('GET', key('quarantine'))
  return holder and call('ZSCORE', key('leases'), holder)
end

local function await_quarantine(task)
  save_task(task)
  call('ZADD', key('suspects'), rank_of(task), task.id)
end

local function admit_suspect()
  local id = not quarantine_taken() and call('ZPOPMIN', key('suspects'))[1]
  local task = id and find_task(id)
  if task then offer(task) end
end

local function drop_lease(task)
  call('ZREM', key('leases'), task.id)
  call('HDEL', key('permits', task.model), task.id)
  if task.suspect and task.token then call('DEL', key('quarantine')) end
  for _, turn in ipairs(task.turns or {}) do call('DEL', turn) end
  task.token, task.permits, task.turns = nil, nil, nil
end

local function close_task(task)
  drop_lease(task)
  call('DEL', key('task', task.id), key('members', task.id))
  uncount(task)
  if task.suspect then admit_suspect() end
  wake(task.model)
end

-- The task, if the caller's token still holds its lease.
local function leased_task()
  local task = find_task(args.task)
  return task and task.token == args.token and task
end

local function quarantine(task, members)
  local by_job = {}
  for _, member in ipairs(members) do
    by_job[member[1]] = by_job[member[1]] or {}
    table.insert(by_job[member[1]], member)
  end
  for _, own in pairs(by_job) do
    local suspect = new_task(task, own, owner_of(task))
    suspect.suspect, suspect.losses, suspect.alone, suspect.strikes = true, task.losses, task.alone, task.strikes
    await_quarantine(suspect)
  end
end

-- Takes a task from a worker that died or broke on it.
local function rescue(task, cause)
  local members = owed(task)
  task.losses = task.losses + 1
  count(task.model, 'rescues', 1)
  if task.losses < QUARANTINE_AFTER and #members > 0 then
    drop_lease(task)
    offer(task)
    return wake(task.model)
  end
  if task.losses < GIVE_UP_AFTER then
    quarantine(task, members)
  elseif #members > 0 then
    end_job(find_job(members[1][1]), 'failed', 'worker_lost',
      'the job lost its worker ' .. task.losses .. ' times in a row (' .. cause .. '): see the workers\' logs')
  end
  close_task(task)
  admit_suspect()
end
