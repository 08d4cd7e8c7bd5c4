-- The list of the jobs that have objects in a payload store, each with the time at which to look at it.
local script = require 'script'

-- Redis may come back without its last seconds. A job that had ended then needs its objects again.
local objects = {KEPT_AFTER_SUCCESS = 30000, KEPT_AFTER_DELETE = 3000, FIRST_LOOK = 5000}
local REFERENCE_MARK = 0xc1

function objects.key(url) return script.key('objects', url) end

-- Lists a job that now refers to an object. It was listed before that object was written, but Redis may have
-- lost that entry in a restart.
function objects.keep_listed(url, id)
  redis.call('ZADD', objects.key(url), 'NX', script.now + objects.FIRST_LOOK, id)
end

-- Does the same if `output` is a reference.
function objects.note_output(url, id, output)
  if url and output:byte() == REFERENCE_MARK then objects.keep_listed(url, id) end
end

-- Makes the cleaner look at this job or group in `delay` milliseconds, if it has objects.
function objects.look_after(delay, job)
  for _, id in ipairs(job.ids) do
    redis.call('ZADD', objects.key(job.payload), 'XX', script.now + delay, id)
  end
end

return objects
