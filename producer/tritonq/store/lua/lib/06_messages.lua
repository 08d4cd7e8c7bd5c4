-- Celery messages, pushed by the same script that makes the task, so neither exists without the other.

local CELERY_PRIORITY, RESCUE = {high = 3, normal = 6, low = 9}, 0
local ids_made = 0

local function new_id()
  ids_made = ids_made + 1
  local hex = redis.sha1hex(prefix .. clock[1] .. '.' .. clock[2] .. '.' .. ids_made)
  return table.concat({hex:sub(1, 8), hex:sub(9, 12), hex:sub(13, 16), hex:sub(17, 20), hex:sub(21, 32)}, '-')
end

local function save_task(task) call('SET', key('task', task.id), encode(task)) end

local function find_task(id)
  local task = get_json(key('task', id))
  if task and task.format > FORMAT then return nil, true end
  return task
end

local function forget_message(task)
  if task.list then call('ZREM', key('sent', task.list), task.id) end
  task.list, task.message, task.missing_since = nil, nil, nil
end

-- Each send has a fresh Celery id, and only the newest can claim the task.
local function send(task, rescue)
  forget_message(task)
  local queue, priority = queue_of(task.model), rescue and RESCUE or CELERY_PRIORITY[task.priority]
  task.message, task.list = new_id(), priority == 0 and queue or queue .. ':' .. priority
  call('LPUSH', key('celery', task.list), encode({
    body = '[["' .. task.id .. '"],{},{}]',
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    headers = {
      lang = 'py', task = 'tritonq.run', id = task.message, argsrepr = "('" .. task.id .. "',)",
      kwargsrepr = '{}', ignore_result = true, model = task.model, sent_at = now,
    },
    properties = {
      correlation_id = task.message, delivery_tag = task.message, delivery_mode = 2, priority = priority,
      delivery_info = {exchange = '', routing_key = queue},
    },
  }))
  call('ZADD', key('sent', task.list), now, task.id)
  call('SADD', key('lists'), task.list)
  save_task(task)
end
