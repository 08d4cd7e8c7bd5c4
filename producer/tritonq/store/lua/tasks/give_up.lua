-- Hands back a task that its worker cannot finish, without the wait for its lease to run out.
-- Arguments: task, token, cause, code (for the job's error, if this keeps happening).
local leases = require 'leases'
local script = require 'script'

local task = leases.callers_task()
if task then leases.rescue(task, script.args.cause, script.args.code) end
