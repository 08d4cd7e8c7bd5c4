-- Task records. A task has a list of job spans, each {job id, run, start, stop}.
--
-- Every position of a live job is committed, or in exactly one task, or at or past the job's `next_slice_at`.
-- A draft's may also be in a retry that it holds.
local records = require 'records'
local script = require 'script'
local shares = require 'shares'
local spans = require 'spans'
local states = require 'states'

local STORED_NAMES = {
  parent = 'job', attempts = 'strikes', lost_leases = 'losses', exclusive = 'alone', may_crash = 'suspect',
  slot_released = 'uncounted', pending_rows = 'owes', sequence_locks = 'turns', calls = 'permits',
}
local MOST_ARGUMENTS = 4000 -- Lua cannot unpack more than 8,000.
-- A task has format 2 only if a worker that knows just format 1 would run it wrongly, or fail its jobs.
local tasks, ids_made = {FORMAT = 2, PRIORITY_RANK = {high = 0, normal = 1e13, low = 2e13}}, 0

function tasks.new_id()
  ids_made = ids_made + 1
  local hex = redis.sha1hex(script.key(script.time[1] .. '.' .. script.time[2], ids_made))
  return table.concat({hex:sub(1, 8), hex:sub(9, 12), hex:sub(13, 16), hex:sub(17, 20), hex:sub(21, 32)}, '-')
end

-- Returns the task, or nil. The second result is true if the task exists, but in a newer format.
function tasks.find(id)
  local task = script.get_json(script.key('task', id))
  if task and task.format > tasks.FORMAT then return nil, true end
  return task and script.swap_names(task, STORED_NAMES)
end

-- Returns the task named by the arguments `task` and `token`, if that token still holds its lease. The lease
-- is also lost if Redis has forgotten one of its `locks` on sequence ids, or one of its `extensions`, since
-- another task may have had that id or those rows.
function tasks.leased(args)
  local task = tasks.find(args.task)
  return task and task.token == args.token and #(task.sequence_locks or {}) >= args.locks
    and (task.extensions or 0) >= args.extensions and task
end

function tasks.save(task)
  redis.call('SET', script.key('task', task.id), cjson.encode(script.swap_names(task, STORED_NAMES)))
  script.swap_names(task, STORED_NAMES)
end

-- Waiting tasks run in ascending order of rank: by priority, and then by age.
function tasks.rank(task) return tasks.PRIORITY_RANK[task.priority] + task.created_at end

function tasks.priority_of(rank)
  return rank >= tasks.PRIORITY_RANK.low and 'low' or rank >= tasks.PRIORITY_RANK.normal and 'normal' or 'high'
end

-- Returns the job that the task is a slice of, while that run of it is live.
function tasks.parent(task) return task.parent and states.live_run(task.parent, task.run) end

function tasks.spans_key(id) return script.key('members', id) end

function tasks.add_spans(id, job_spans)
  local texts, formatted, suffix = {}, {}, nil
  for i, span in ipairs(job_spans) do
    -- Numbers are slow to format, and most spans differ from the one before only in their job.
    if span[2] ~= formatted[2] or span[3] ~= formatted[3] or span[4] ~= formatted[4] then
      formatted, suffix = span, string.format(' %d %d %d', unpack(span, 2))
    end
    texts[i] = span[1] .. suffix
  end
  for i = 1, #texts, MOST_ARGUMENTS do
    redis.call('RPUSH', tasks.spans_key(id), unpack(texts, i, math.min(#texts, i + MOST_ARGUMENTS - 1)))
  end
end

-- Returns the task's spans of live jobs, without the committed rows and without the spans in `except`.
function tasks.pending(task, except)
  local excluded, pending = {}, {}
  for _, span in ipairs(except or {}) do
    local job = records.find(span[1])
    if job then excluded[job.id] = spans.add(excluded[job.id] or job.done, span[3], span[4]) end
  end
  for _, text in ipairs(redis.call('LRANGE', tasks.spans_key(task.id), 0, -1)) do
    local id, run, start, stop = text:match('(%S+) (%d+) (%d+) (%d+)')
    local job = states.live_run(id, tonumber(run))
    for _, gap in ipairs(job and spans.gaps(excluded[id] or job.done, tonumber(start), tonumber(stop)) or {}) do
      pending[#pending + 1] = {id, job.run, gap[1], gap[2]}
    end
  end
  return pending
end

-- Returns whose turn a task with these spans waits for. No tenant's rows wait for another's turn.
local function tenant_of(job_spans)
  local tenant
  for i, span in ipairs(job_spans) do
    local own = records.find(span[1]).tenant
    if i > 1 and own ~= tenant then return shares.ALL_TENANTS end
    tenant = own
  end
  return tenant
end

-- Returns an unsaved task with the model and options of `like`, a job or a task. A `parent` makes it a slice.
function tasks.new(like, job_spans, parent)
  local task = {
    format = like.task_format or like.format or script.FORMAT, id = tasks.new_id(), model = like.model,
    priority = like.priority, request = like.request, mixed = like.mixed, tenant = tenant_of(job_spans),
    created_at = script.now, attempts = 0, lost_leases = 0,
  }
  if parent then
    task.parent, task.run, parent.tasks = parent.id, parent.run, parent.tasks + 1
    records.save(parent)
  end
  tasks.add_spans(task.id, job_spans)
  return task
end

return tasks
