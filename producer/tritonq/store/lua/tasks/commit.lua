-- Stores finished rows, each at most once. A job's last rows take it from queued or running to succeeded.
-- Arguments: task, token, pin, busy_ms, and two lists whose items have run, start, stop, failed and grows:
--   results: small results of whole jobs that agree in all those fields, with their `ids` and `blobs`;
--   pieces: all other output, with job, blocks and blob. A piece without a blob is too large for Lua, and
--     was written to its place earlier in this transaction.
-- Returns the ids of the pieces' jobs that want no more results, or false if the lease is lost.
local objects = require 'objects'
local progress = require 'progress'
local records = require 'records'
local script = require 'script'
local spans = require 'spans'
local states = require 'states'
local tasks = require 'tasks'

local args, task, ended = script.args, tasks.leased(script.args), {}

-- Returns the job if it can take these rows.
local function accepting_job(id, rows)
  local job = task and states.live_run(id, rows.run)
  return job and progress.pin(job, args.pin) and not (rows.grows and progress.fail_if_full(job)) and job
end

-- A small result gets a string key, so that one MGET can fetch many results along with their records.
local function store_results(rows)
  local by_id = {}
  for i, id in ipairs(rows.ids) do by_id[id] = script.blob(rows.blobs[i]) end
  for _, job in ipairs(records.find_groups(rows.ids)) do
    if accepting_job(job.id, rows) and #job.done == 0 then
      local results = {}
      for i, id in ipairs(job.ids) do
        results[i] = by_id[id]
        objects.note_output(job.payload, id, results[i])
      end
      job.small_result = true
      progress.mark_done(task, job, rows)
      records.set_each('result', job.ids, results, job.expires_at)
      -- When a job is committed by itself, its client is probably waiting for it.
      if #args.results == 1 and #rows.ids == 1 then records.announce_with_result(job, results[1]) end
    end
  end
end

local function store_piece(piece)
  local output, job = script.key('output', piece.job), accepting_job(piece.job, piece)
  if not job then ended[#ended + 1] = piece.job end
  if job and not spans.overlap(job.done, piece.start, piece.stop) then
    if piece.blob then
      redis.call('HSET', output, 'piece:' .. piece.start, script.blob(piece.blob))
      objects.note_output(job.payload, job.id, script.blob(piece.blob))
    end
    redis.call('HSET', output, 'stop:' .. piece.start, piece.stop)
    progress.mark_done(task, job, piece)
  elseif not piece.blob and redis.call('HEXISTS', output, 'stop:' .. piece.start) == 0 then
    redis.call('HDEL', output, 'piece:' .. piece.start)
  end
end

for _, rows in ipairs(args.results) do store_results(rows) end
for _, piece in ipairs(args.pieces) do store_piece(piece) end
if not task then return false end
tasks.save(task)
return ended
