-- Stores finished rows, once. The last of them takes the job queued | running -> succeeded.
-- Precondition, for each piece: the lease holds, the job's run is live, and the rows are not yet committed.
-- Arguments: task, token, pin, busy_ms, pieces ({job, run, start, stop, failed, bytes, blocks, blob}).
--   A piece with no blob was put in its place by this same transaction, since Lua is slow on large strings.
-- Returns the ids of the jobs that want no more results, or false if the lease is lost.

local SMALL_RESULT = 65536  -- It gets a plain key, so that one MGET fetches many with their records.
local task, ended = leased_task(), {}
for _, piece in ipairs(args.pieces) do
  local output, job = key('output', piece.job), task and live_run(piece.job, piece.run)
  local wanted = job and pin(job, args.pin) and not fail_if_full(job, piece.bytes, piece.stop - piece.start)
  if not wanted then ended[#ended + 1] = piece.job end

  if wanted and not overlaps(job.done, piece.start, piece.stop) then
    if piece.blob and piece.bytes <= SMALL_RESULT and piece.stop - piece.start == job.rows then
      job.small_result = true
      call('SET', key('result', job.id), blob(piece.blob))
    elseif piece.blob then
      call('HSET', output, 'stop:' .. piece.start, piece.stop, 'piece:' .. piece.start, blob(piece.blob))
    else
      call('HSET', output, 'stop:' .. piece.start, piece.stop)
    end
    mark_done(task, job, piece)
  elseif not piece.blob and call('HEXISTS', output, 'stop:' .. piece.start) == 0 then
    call('HDEL', output, 'piece:' .. piece.start)
  end
end
if not task then return false end
save_task(task)
return ended
