-- Hands back a task that its worker cannot finish, without the wait for its lease to run out.
-- Arguments: task, token, message, cause, code (for the job's error, if this keeps happening).
local leases = require 'leases'
local script = require 'script'
local tasks = require 'tasks'

local args, task = script.args, tasks.find(script.args.task)
-- If the claim itself failed, the caller has only the task's message.
if task and (task.token == args.token or task.message == args.message) then
  leases.rescue(task, args.cause, args.code)
end
