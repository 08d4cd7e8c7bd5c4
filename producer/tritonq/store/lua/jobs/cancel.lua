-- queued | running -> canceled. The job's tasks find out at their next claim, renewal or commit.
-- Arguments: id.
local script = require 'script'
local states = require 'states'

local job = states.current(script.args.id)
if job and states.is_live(job) then states.finish(job, 'canceled', 'canceled', 'the job was canceled') end
