-- A model's permits, which limit its chunks in flight across all workers, and the tasks parked without one.
--
-- A call takes one permit, or a part of one if Triton can batch it with other calls.
-- A SLICE task holds part of a large job. Slices always leave one permit for SHARED tasks, which hold whole
-- jobs. An EXCLUSIVE task needs every permit. While a model is backing off, one task at a time may try it.
local catalog = require 'catalog'
local messages = require 'messages'
local parking = require 'parking'
local script = require 'script'
local tasks = require 'tasks'

local EXCLUSIVE, SHARED, SLICE = 'alone', 'small', 'bulk' -- As they are stored.
local WAKE_PATIENCE = 5000
local parallel_tasks, learned = {}, {}
local permits = {EXCLUSIVE = EXCLUSIVE, SHARED = SHARED, SLICE = SLICE, MODELS_WITH_PARKED = script.key('gates')}

function permits.class(task) return task.exclusive and EXCLUSIVE or task.parent and SLICE or SHARED end

-- Returns how many permits the model has, and how many of them slices may hold.
function permits.limits(model)
  local entry = catalog.entry(model)
  if not (entry and entry.fewest) then return 1, 1 end
  local key = catalog.permits_key('limit', model)
  learned[key] = learned[key] or tonumber(redis.call('GET', key)) or 0
  local limit = math.min(math.max(learned[key], entry.fewest), entry.most)
  return limit, math.max(1, limit - 1)
end

function permits.set_limit(model, limit, kept_ms)
  local key = catalog.permits_key('limit', model)
  learned[key] = limit
  redis.call('SET', key, limit, 'PX', kept_ms)
end

-- Returns the rows of one round of calls, with every permit in use.
function permits.round_rows(model) return permits.limits(model) * catalog.chunk_rows(model) end

-- Returns how many slices of one job should run at once: some on each worker, with a slot left over.
function permits.max_parallel_tasks(model)
  if parallel_tasks[model] then return parallel_tasks[model] end
  local queue, workers, slots, processes = catalog.queue(model), 0, 0, 0
  for _, worker in ipairs(catalog.live_workers()) do
    if worker.queues[queue] then
      workers, slots, processes = workers + 1, slots + worker.slots, processes + worker.processes
    end
  end
  local _, slice_limit = permits.limits(model)
  parallel_tasks[model] = math.min(slice_limit, math.max(1, workers, math.min(slots - 1, 2 * processes)))
  return parallel_tasks[model]
end

-- Returns one slice's fair number of permits, which may be a fraction.
function permits.per_slice(model)
  local _, slice_limit = permits.limits(model)
  return slice_limit / permits.max_parallel_tasks(model)
end

-- Returns how many calls a slice may have in flight, if `free` permits are there for it and each call takes `cost`.
function permits.slice_calls(model, free, cost)
  return math.max(1, math.floor(math.min(free, math.ceil(permits.per_slice(model))) / cost + 1e-6))
end

-- Returns how many permits a task of each class could get now, how many are `held`, and whether the model
-- `is_stopped` by a backoff, a pause or an exclusive task.
function permits.free(model)
  local held = {[EXCLUSIVE] = 0, [SHARED] = 0, [SLICE] = 0}
  for _, holder in ipairs(redis.call('HVALS', catalog.permits_key('permits', model))) do
    local class, rounded, exact = holder:match('(%a+) (%d+) ?(%S*)')
    held[class] = held[class] + (tonumber(exact) or rounded)
  end
  local all_held = held[EXCLUSIVE] + held[SHARED] + held[SLICE]
  local idle = all_held == 0
  local backoff = script.get_json(catalog.backoff_key(model))
  if backoff or held[EXCLUSIVE] > 0 then
    local trial = idle and script.now >= backoff.over_at and 1 or 0
    return {[EXCLUSIVE] = trial, [SHARED] = trial, [SLICE] = trial, held = all_held, is_stopped = true}
  end
  local limit, slice_limit = permits.limits(model)
  -- A part of a permit counts as a whole one, or a stream of small calls could keep a full batch out.
  local free, for_slices = math.ceil(limit - all_held - 1e-6), math.ceil(slice_limit - held[SLICE] - 1e-6)
  -- A slice waits for half its fair number, or a job would split into ever more tasks with one permit each.
  if held[SLICE] > 0 and for_slices < permits.per_slice(model) / 2 then for_slices = 0 end
  return {[EXCLUSIVE] = idle and 1 or 0, [SHARED] = free, [SLICE] = math.min(free, for_slices), held = all_held}
end

-- Returns whether a slice of this job is running.
function permits.held_for(job)
  return table.concat(redis.call('HVALS', catalog.permits_key('permits', job.model))):find(job.id, 1, true) ~= nil
end

-- Returns whether tasks of the model wait for a permit, or did until just now.
function permits.any_parked(model)
  return redis.call('SISMEMBER', permits.MODELS_WITH_PARKED, catalog.permit_owner(model)) == 1
end

function permits.park(task)
  messages.forget(task)
  tasks.save(task)
  local is_first = redis.call('SADD', permits.MODELS_WITH_PARKED, catalog.permit_owner(task.model)) == 1
  if is_first and catalog.has_tenants(task.model) then parking.start_afresh(task.model) end
  parking.add(task, permits.class(task))
end

-- Returns whether the workers that are up consume only other queues. Such a task is sent out of turn, because a
-- wait for its claim would hold up the Triton model's other names.
local function has_no_worker(task)
  return redis.call('EXISTS', script.key('consumed', catalog.queue(task.model))) == 0
    and redis.call('EXISTS', script.key('workers')) == 1
end

local function send_woken(task)
  task.woken = true
  messages.send(task, task.lost_leases > 0)
end

-- Sends the first parked task that can get a permit. Its claim wakes the next, so no message is sent in vain.
-- The key `woken` has the sent task's rank, and only a lower one is sent meanwhile.
function permits.wake(model)
  model = catalog.permit_owner(model)
  if not permits.any_parked(model) then return end
  local free, woken = permits.free(model), catalog.permits_key('woken', model)
  -- An exclusive task that cannot start yet holds back the tasks behind it.
  local eligible = {[EXCLUSIVE] = true, [SHARED] = free[SHARED] > 0, [SLICE] = free[SLICE] > 0}
  local best, any = parking.first_in_line(eligible, function(class) return parking.first(class, model) end)
  if not any then return redis.call('SREM', permits.MODELS_WITH_PARKED, model) end
  if not best then return end

  local like, by_turns = {model = model, priority = tasks.priority_of(best.rank)}, catalog.has_tenants(model)
  local rank = by_turns and tasks.PRIORITY_RANK[like.priority] or best.rank
  if rank >= (tonumber(redis.call('GET', woken)) or math.huge) then return end
  if by_turns then
    -- While slices of a higher priority wait, no tenant's slice will start here, so nobody waits for one.
    local may_skip = not eligible[SLICE] and parking.first(SLICE, model, '-inf', rank - 1)
    local place, has_turn = parking.next_turn(like, eligible, may_skip)
    if has_turn then best = place end -- If the index has been lost, the tasks go by age.
  end
  if not best or free[best.class] <= 0 then return end

  local task, newer = tasks.find(best.id)
  if newer then return end
  parking.remove(like, best)
  if not task then return permits.wake(model) end
  if by_turns and has_no_worker(task) then
    messages.send(task)
    parking.effort_left = parking.effort_left - 8
    return parking.effort_left > 0 and permits.wake(model)
  end
  redis.call('SET', woken, rank, 'PX', WAKE_PATIENCE)
  send_woken(task)
end

-- Sends a task to Celery if a permit is free and no other task waits for one. Otherwise parks it.
-- Celery's lists know no turns, so a model with tenants has only one task of a priority there at a time.
function permits.send_or_park(task)
  local model = task.model
  if task.tenant then catalog.note_tenant(model) end
  if permits.free(model)[permits.class(task)] <= 0 then return permits.park(task) end
  if not permits.any_parked(model) then
    if not catalog.has_tenants(model) or has_no_worker(task) then return messages.send(task, task.lost_leases > 0) end
    local woken, rank = catalog.permits_key('woken', model), tasks.PRIORITY_RANK[task.priority]
    if redis.call('SET', woken, rank, 'NX', 'PX', WAKE_PATIENCE) then return send_woken(task) end
  end
  permits.park(task)
  permits.wake(model)
end

return permits
