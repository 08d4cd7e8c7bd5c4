-- Adds its job's next rows to a running slice, and gives it the permits that a new slice would get.
-- It refuses if another task could use those permits, or if the slice's own rows have been in trouble.
-- Arguments: task, token, extensions (how many it has had), rows (how many it wants), calls (how many are in flight).
-- Returns the new span and the `Claim`'s fields that change, as JSON, or false.
local leases = require 'leases'
local permits = require 'permits'
local script = require 'script'
local slices = require 'slices'
local tasks = require 'tasks'

local args, task = script.args, tasks.leased(script.args)
if not task then return false end
if (task.extensions or 0) > args.extensions then return task.last_extension end -- The reply was lost.
local job = not task.slot_released and tasks.parent(task)
if not job or task.attempts > 0 or task.lost_leases > 0 or task.may_crash or task.waiting_for then return false end

local model, free = task.model, permits.free(task.model)
if free.is_stopped or permits.any_parked(model) or job.tasks > permits.max_parallel_tasks(model) then return false end
local span = slices.take_rows(job, args.rows)
if not span then return false end
tasks.add_spans(task.id, {span})

local limit, slice_limit = permits.limits(model)
local own = task.calls * task.cost
local calls = permits.slice_calls(model, own + math.max(0, slice_limit - free.held), task.cost)
local claim = {calls = calls, held = free.held - own + calls * task.cost, limit = limit, now_ms = script.now}
task.pending_rows, task.extensions = nil, args.extensions + 1
task.last_extension = cjson.encode({{span[3], span[4]}, claim})
leases.hold_permits(task, math.max(calls, args.calls))
slices.enqueue(job) -- Workers may have joined.
return task.last_extension
