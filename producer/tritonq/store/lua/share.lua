-- Narrows a running task to the rows that it keeps, and lets other workers have the rest.
-- Precondition: the lease holds.
-- Arguments: task, token, keep (members), pace, permits.

local task = leased_task()
if not task then return end
local rest = owed(task, args.keep)
replace_members(task, args.keep)
task.owes = nil
save_task(task)
hand_on(task, rest, args.pace)
if args.permits < task.permits then hold(task, args.permits) end
wake(task.model)
