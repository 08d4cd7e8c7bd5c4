-- Ends a task. Whatever it still owes becomes new tasks, so a worker cannot drop a row by forgetting it.
-- Precondition: the lease holds.
-- Arguments: task, token, counts, setbacks ({members, strikes, alone, suspect, delay_ms, detail,
--   waiting_for}), and optionally pace, limit (the model's new number of permits), pause (why
--   the model cannot be used), reached (it answered), broke (the worker's own error).

local PAUSE_FIRST, PAUSE_LONGEST, PAUSE_KEPT, LIMIT_KEPT = 100, 2000, 30000, 600000

local task = leased_task()
if not task then return end
if args.broke then return rescue(task, args.broke) end

for field, amount in pairs(args.counts) do count(task.model, field, amount) end
if args.limit then call('SET', key('limit', task.model), args.limit, 'PX', LIMIT_KEPT) end
if args.pause then
  local last = get_json(key('pause', task.model))
  local length = math.min(PAUSE_LONGEST, last and 2 * last.length or PAUSE_FIRST)
  local pause = {reason = args.pause, length = length, over_at = now + length}
  call('SET', key('pause', task.model), encode(pause), 'PX', PAUSE_KEPT)
elseif args.reached then
  call('DEL', key('pause', task.model))
end
drop_lease(task)

local set_back = {}
for _, setback in ipairs(args.setbacks) do
  local members = {}
  for _, member in ipairs(setback.members) do
    local job = live_run(member[1], member[2])
    if job then
      job.detail = setback.detail
      set_running(task, job)
      clock_since(job, 'held', task.claimed_at)
      members[#members + 1], set_back[#set_back + 1] = member, member
    end
  end
  if #members > 0 then
    local retry = new_task(task, members, owner_of(task))
    retry.strikes, retry.alone = setback.strikes, setback.alone
    retry.suspect = setback.suspect or task.alone and task.suspect or nil
    if setback.waiting_for ~= '' then
      retry.waiting_for = setback.waiting_for
      retry.waiting_since = task.waiting_for == setback.waiting_for and task.waiting_since or now
    end
    if setback.delay_ms > 0 then
      save_task(retry)
      call('ZADD', key('delayed'), now + setback.delay_ms, retry.id)
    else
      offer(retry)
    end
  end
end

local owner = owner_of(task)
if owner and args.pace then
  owner.pace = args.pace
  save(owner)
end
if task.owes ~= 0 then hand_on(task, owed(task, set_back), args.pace) end
close_task(task)
