-- Celery messages. The script that makes a task also pushes its message, so neither exists without the other.
local catalog = require 'catalog'
local script = require 'script'
local tasks = require 'tasks'

local CELERY_PRIORITY, URGENT = {high = 3, normal = 6, low = 9}, 0
local messages = {}

-- Returns the Celery list for a job or a task.
function messages.list(like) return catalog.queue(like.model) .. ':' .. CELERY_PRIORITY[like.priority] end

function messages.forget(task)
  if task.list then redis.call('ZREM', script.key('sent', task.list), task.id) end
  task.list, task.message, task.missing_since = nil, nil, nil
end

-- Each message has a new Celery id, and only the newest can claim the task.
function messages.send(task, urgent)
  messages.forget(task)
  local queue, priority = catalog.queue(task.model), urgent and URGENT or CELERY_PRIORITY[task.priority]
  task.message, task.list = tasks.new_id(), urgent and queue or messages.list(task)
  redis.call('LPUSH', script.key('celery', task.list), cjson.encode({
    body = '[["' .. task.id .. '"],{},{}]',
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    headers = {
      lang = 'py', task = 'tritonq.run', id = task.message, argsrepr = "('" .. task.id .. "',)",
      kwargsrepr = '{}', ignore_result = true, model = task.model, sent_at = script.now,
    },
    properties = {
      correlation_id = task.message, delivery_tag = task.message, delivery_mode = 2, priority = priority,
      delivery_info = {exchange = '', routing_key = queue},
    },
  }))
  redis.call('ZADD', script.key('sent', task.list), script.now, task.id)
  redis.call('SADD', script.key('lists'), task.list)
  tasks.save(task)
end

return messages
