-- Locks a sequence id until the task's lease ends, so that two sequences with that id never run at once.
-- Arguments: task, token, sequence_id.
-- Returns whether the task has the lock.
local script = require 'script'
local tasks = require 'tasks'

local task = tasks.leased(script.args)
if not task then return false end
local lock = script.key('turn', redis.sha1hex(script.args.sequence_id) .. ':' .. task.model)
local holder = redis.call('GET', lock)
if holder and holder ~= task.id and redis.call('ZSCORE', script.key('leases'), holder) then return false end
redis.call('SET', lock, task.id)
task.sequence_locks = task.sequence_locks or {}
table.insert(task.sequence_locks, lock)
tasks.save(task)
return true
