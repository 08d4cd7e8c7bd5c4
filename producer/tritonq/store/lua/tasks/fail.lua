-- queued | running -> failed, for the jobs that are not pinned to another model version than the task's.
-- Arguments: task, token, pin, runs (by job id), code, message, and optionally row.
local progress = require 'progress'
local script = require 'script'
local states = require 'states'
local tasks = require 'tasks'

local args, task = script.args, tasks.leased(script.args)
for id, run in pairs(task and args.runs or {}) do
  local job = states.live_run(id, run)
  if job and (not args.pin or progress.pin(job, args.pin)) then
    progress.note_start(task, job)
    progress.add_time(job, 'held', task.claimed_at)
    states.finish(job, 'failed', args.code, args.message, args.row)
  end
end
