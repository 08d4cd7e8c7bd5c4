-- Stores finished rows, once. The last of them takes the job queued | running -> succeeded.
-- Precondition, for each job: the lease holds, its run is live, and the rows are not yet committed.
-- Arguments: task, token, pin, busy_ms, and the rows, each {run, start, stop, failed, grows (the output
--   is larger than its input)}, in two lists:
--   results: small and whole ones that agree in all that, with jobs (their ids) and blobs;
--   pieces: the others, with job, blocks and blob. A piece with no blob was put in its place by this
--     same transaction, since Lua is slow on large strings.
-- Returns the ids of the pieces' jobs that want no more results, or false if the lease is lost.

local ENCLOSED_BYTES = 6000
local task, ended = leased_task(), {}

local function wanting(id, rows)
  local job = task and live_run(id, rows.run)
  return job and pin(job, args.pin) and not (rows.grows and fail_if_full(job)) and job
end

-- A job that has a commit to itself is likely waited for, and this spares its waiter a read.
local function enclose(job, result)
  local news = #result < ENCLOSED_BYTES and table.concat({job.id, record_of(job), result}, '\0')
  if news and #news <= ENCLOSED_BYTES then
    announced[job.id] = nil
    call('PUBLISH', key('events'), news)
  end
end

-- A result gets a plain key, so that one MGET fetches many with their records.
local function store_results(rows)
  local blob_of = {}
  for i, id in ipairs(rows.jobs) do blob_of[id] = rows.blobs[i] end
  for _, job in ipairs(find_alike(rows.jobs)) do
    if wanting(job.id, rows) and #job.done == 0 then
      local results = {}
      for i, id in ipairs(job.ids) do results[i] = blob(blob_of[id]) end
      job.small_result = true
      set_each('result', job.ids, results)
      mark_done(task, job, rows)
      if #args.results == 1 and #rows.jobs == 1 then enclose(job, results[1]) end
    end
  end
end

local function store_piece(piece)
  local output, job = key('output', piece.job), wanting(piece.job, piece)
  if not job then ended[#ended + 1] = piece.job end
  if job and not overlaps(job.done, piece.start, piece.stop) then
    if piece.blob then call('HSET', output, 'piece:' .. piece.start, blob(piece.blob)) end
    call('HSET', output, 'stop:' .. piece.start, piece.stop)
    mark_done(task, job, piece)
  elseif not piece.blob and call('HEXISTS', output, 'stop:' .. piece.start) == 0 then
    call('HDEL', output, 'piece:' .. piece.start)
  end
end

for _, rows in ipairs(args.results) do store_results(rows) end
for _, piece in ipairs(args.pieces) do store_piece(piece) end
if not task then return false end
save_task(task)
return ended
