-- Uploads, and the drafts that let a large job start before its upload has ended.
--
-- A draft is a record with an `upload` field. Workers run its slices like any others, but it is in no list or
-- count of jobs, and it expires with its input. Only the submit turns it into a job. The field holds:
--   blocks: how many blocks have arrived, from the first on;
--   rows, next_slice_at: how far slices may go, and how far they have gone;
--   chunk_rows: what `rows` is a multiple of, so that no batch is cut short;
--   held: the retries that wait for the whole input.
local catalog = require 'catalog'
local metrics = require 'metrics'
local new_jobs = require 'new_jobs'
local permits = require 'permits'
local records = require 'records'
local script = require 'script'
local slices = require 'slices'
local states = require 'states'
local tasks = require 'tasks'

local DRAFT_DEADLINE, FIRST_SLICE_CHUNKS = 7 * 86400000, 4
local uploads, key = {}, script.key

-- An earlier release would list a draft that fails. Any worker's sweep may touch one, whatever its queue.
function uploads.workers_run_drafts(model)
  local queue, is_consumed = catalog.queue(model), false
  for _, worker in ipairs(catalog.live_workers()) do
    if (worker.task_format or 1) < tasks.FORMAT then return false end
    is_consumed = is_consumed or worker.queues[queue]
  end
  return is_consumed
end

-- Makes a draft, if the model is known to take the job's rows apart. Returns whether the job has one.
function uploads.open_draft(new)
  if records.find(new.id) then return true end
  local common = script.args.common
  local entry = catalog.entry(common.model)
  local takes_rows = entry and entry.chunk_rows and (entry.max_batch_size or 0) > 0
  if not (takes_rows and uploads.workers_run_drafts(common.model)) then return false end

  local job = new_jobs.group(new)
  new_jobs.add(job, new)
  local chunk_rows = math.min(entry.chunk_rows, cjson.decode(common.request).batch_size or math.huge)
  job.upload = {blocks = 0, rows = 0, next_slice_at = 0, chunk_rows = chunk_rows}
  job.idempotency, job.notify = nil, nil
  -- A record that has started already enters no index and no histogram at its first claim.
  job.state, job.run, job.queued_at, job.started_at = 'running', 1, script.now, script.now
  job.deadline_at, job.held_ms, job.triton_ms = script.now + DRAFT_DEADLINE, 0, 0
  job.next_slice_at, job.tasks = job.rows, 0
  job.slice_rows = chunk_rows * math.max(FIRST_SLICE_CHUNKS, math.ceil(permits.per_slice(job.model)))
  records.save(job)
  -- A claim drops the tasks of a job that has no time ahead in this index.
  redis.call('ZADD', key('deadlines'), redis.call('PEXPIRETIME', key('input', job.id)) + 1000, job.id)
  return true
end

-- Returns whether every field of the input has arrived. A draft's commits may have freed some since.
function uploads.is_complete(new)
  local input, draft = key('input', new.id), records.find(new.id)
  local fields = redis.call('HLEN', input)
  for number = 0, draft and draft.upload.blocks - 1 or -1 do fields = fields + 1 - redis.call('HEXISTS', input, number) end
  return fields == new.fields and (draft or not new.has_draft)
end

-- Removes an upload, unless it has become a job. Its tasks find out at their next claim, renewal or commit.
function uploads.discard(id)
  local job, newer = records.find(id)
  if newer or (job and not job.upload) then return end
  redis.call('UNLINK', key('input', id), key('output', id), key('job', id))
  redis.call('ZREM', key('deadlines'), id)
  redis.call('HDEL', key('uploads'), id)
end

-- Turns a draft into a job, which keeps the draft's rows and tasks, or its failure. Its times count from now.
function uploads.submit_draft(job, new)
  local upload, slice_count, ended_as, failure = job.upload, job.tasks, job.finished_at and job.state, job.error
  job.upload, job.idempotency, job.notify = nil, new.idempotency, script.args.common.notify
  job.run, job.created_at, job.started_at, job.held_at, job.triton_at = 0, script.now, nil, nil, nil
  states.start_run(job)
  job.next_slice_at, job.tasks = upload.next_slice_at, slice_count
  redis.call('PERSIST', key('output', job.id))
  if job.messages then
    job.started_at = script.now
    metrics.observe(job, 'wait', 0)
    states.enter(job, 'running')
  end
  if ended_as then
    -- A full Redis takes the committed rows back, so the input is no longer whole. A full payload store does not.
    if failure.code == 'store_full' and job.freed and job.rows_done == 0 then
      redis.call('UNLINK', key('input', job.id))
    end
    return states.finish(job, ended_as, failure.code, failure.message, job.error_row and job.error_row[2])
  end
  for _, retry in ipairs(upload.held or {}) do
    local task = tasks.new(job, retry.spans, job)
    task.attempts, task.exclusive, task.may_crash = retry.attempts, retry.exclusive, retry.may_crash or nil
    task.search = retry.search ~= '' and retry.search or nil
    permits.send_or_park(task)
  end
  slices.enqueue(job)
end

return uploads
