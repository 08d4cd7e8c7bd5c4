-- Narrows a running task to the rows that it keeps, and queues the rest for other workers.
-- Arguments: task, token, keep (job spans), slice_rows, calls (how many are in flight).
local leases = require 'leases'
local permits = require 'permits'
local script = require 'script'
local slices = require 'slices'
local tasks = require 'tasks'

local args, task = script.args, tasks.leased(script.args)
if not task then return end
local rest = tasks.pending(task, args.keep)
redis.call('DEL', tasks.spans_key(task.id))
tasks.add_spans(task.id, args.keep)
task.pending_rows = nil
tasks.save(task)
slices.requeue_rest(task, rest, args.slice_rows)
if args.calls < task.calls then leases.hold_permits(task, args.calls) end
permits.wake(task.model)
