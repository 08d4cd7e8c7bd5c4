-- A large job runs as a few tasks at a time. Each takes a slice of rows, from position `next_slice_at` on.
-- A draft has that position in its `upload`, along with the `rows` that have arrived.
local permits = require 'permits'
local records = require 'records'
local script = require 'script'
local spans = require 'spans'
local tasks = require 'tasks'

local slices = {}

local function has_rows_left(range) return range.next_slice_at < range.rows and not range.held end

-- Returns the job span of about this many of the job's next rows, or nil. It cuts through no sequence.
function slices.take_rows(job, rows)
  local range = job.upload or job
  local gap = has_rows_left(range) and spans.gaps(job.done, range.next_slice_at, range.rows)[1]
  if not gap then return end
  local stop, cuts = gap[1] + rows, job.sequences and redis.call('HGET', script.key('input', job.id), 'cuts')
  for _, cut in ipairs(cjson.decode(cuts or '[]')) do
    if cut >= stop then
      stop = cut
      break
    end
  end
  range.next_slice_at = math.min(stop, gap[2])
  records.save(job)
  return {job.id, job.run, gap[1], range.next_slice_at}
end

-- Makes slices until the job has as many tasks as should run at once.
function slices.enqueue(job)
  while has_rows_left(job.upload or job) and job.tasks < permits.max_parallel_tasks(job.model) do
    local span = slices.take_rows(job, job.slice_rows)
    if not span then return end
    permits.send_or_park(tasks.new(job, {span}, job))
  end
end

-- Stops counting a slice among its job's tasks, so that the job enqueues another.
function slices.release_slot(task)
  local parent = not task.slot_released and tasks.parent(task)
  if not parent then return end
  task.slot_released, parent.tasks = true, parent.tasks - 1
  records.save(parent)
  slices.enqueue(parent)
end

-- Queues the job spans that `task` will not run. `slice_rows` is how many rows suit one task.
function slices.requeue_rest(task, rest, slice_rows)
  local last = rest[#rest]
  if not last then return end
  local parent, job = tasks.parent(task), records.find(last[1])
  -- If the rest is one job's and ends at `next_slice_at`, that moves back, and those rows become slices.
  local ordinary = not (task.exclusive or task.search) and task.attempts == 0
  local range = job.upload or job
  if ordinary and slice_rows and rest[1][1] == job.id and last[4] == range.next_slice_at then
    parent, range.next_slice_at, job.slice_rows = job, last[3], slice_rows
    records.save(job)
    table.remove(rest)
  end
  if #rest > 0 then
    local new = tasks.new(task, rest, parent)
    new.exclusive, new.attempts, new.may_crash = task.exclusive, task.attempts, task.exclusive and task.may_crash or nil
    new.search = task.search
    if permits.class(new) == permits.SHARED and not task.search then new.created_at = task.created_at end
    permits.send_or_park(new)
  end
  if parent then slices.enqueue(parent) end
end

-- Keeps a draft's retry for the submit, if it needs the whole input, and returns true. A search for bad rows
-- does, because it tries rows from all over the job. The draft then gets no more slices.
function slices.hold_until_uploaded(task, retry)
  local parent = (retry.search ~= '' or retry.waiting_for == 'upload') and tasks.parent(task)
  if not (parent and parent.upload) then return false end
  parent.upload.held = parent.upload.held or {}
  table.insert(parent.upload.held, retry)
  records.save(parent)
  return true
end

return slices
