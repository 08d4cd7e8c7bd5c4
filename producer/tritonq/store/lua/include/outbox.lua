-- Notifications of one kind wait in the outbox until they are due, and then in their receiver's own queue.
-- That way the backlog of a slow receiver delays no other.
local records = require 'records'
local script = require 'script'
local states = require 'states'

local outbox = {}

function outbox.notification_key(id) return script.key(states.NOTIFICATION, id) end
function outbox.receivers_key(kind) return script.key('lanes', kind) end
function outbox.receiver_queue(receiver) return script.key('lane', receiver) end

function outbox.drop_receiver_if_empty(kind, receiver)
  if redis.call('EXISTS', outbox.receiver_queue(receiver)) == 1 then return end
  redis.call('ZREM', outbox.receivers_key(kind), receiver)
end

-- Returns the notification's `deliveries` entry in its job's record, to change, unless that run is gone.
function outbox.delivery(notification)
  local job = records.find(notification.job.id)
  if not job or job.run ~= notification.job.run then return {} end
  records.save(job)
  return job.deliveries[notification.kind]
end

return outbox
