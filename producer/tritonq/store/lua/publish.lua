-- Updates the catalogue. When a model moves to another queue, its unclaimed tasks follow.
-- Arguments: models ({name, entry, about}; the entry's fields are laid over the old ones, and `about` is
--   JSON for people), gone (names that no replica has any more), replicas ({address, JSON} pairs).

local REPLICAS_KEPT = 60000

local function reroute(model)
  for _, list in ipairs(call('SMEMBERS', key('lists'))) do
    for _, id in ipairs(call('ZRANGE', key('sent', list), 0, -1)) do
      local task = find_task(id)
      if task and task.model == model then send(task) end
    end
  end
end

for _, model in ipairs(args.models) do
  local old_queue, entry = queue_of(model.name), catalogued(model.name) or {}
  for field, value in pairs(model.entry) do entry[field] = value end
  entries[model.name] = entry
  call('HSET', key('catalogue'), model.name, encode(entry))
  if model.about then call('HSET', key('about'), model.name, model.about) end
  if entry.queue ~= old_queue then reroute(model.name) end
end
for _, name in ipairs(args.gone) do
  call('HDEL', key('catalogue'), name)
  call('HDEL', key('about'), name)
end
for _, replica in ipairs(args.replicas) do
  call('HSET', key('replicas'), replica[1], now .. ' ' .. replica[2])
  call('PEXPIRE', key('replicas'), REPLICAS_KEPT)
end
local replicas = call('HGETALL', key('replicas'))
for i = 1, #replicas, 2 do
  if now - replicas[i + 1]:match('%d+') > REPLICAS_KEPT then call('HDEL', key('replicas'), replicas[i]) end
end
