-- Reserves sequence labels for a task until its lease ends, so that equal labels take turns.
-- Arguments: task, token, labels.
-- Returns the labels that the task now has.

local task, taken = leased_task(), {}
if not task then return taken end
task.turns = task.turns or {}
for _, label in ipairs(args.labels) do
  local turn = key('turn', redis.sha1hex(label) .. ':' .. task.model)
  local holder = call('GET', turn)
  if not holder or holder == task.id or not call('ZSCORE', key('leases'), holder) then
    call('SET', turn, task.id)
    table.insert(task.turns, turn)
    taken[#taken + 1] = label
  end
end
save_task(task)
return taken
