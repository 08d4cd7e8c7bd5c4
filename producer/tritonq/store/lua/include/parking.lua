-- The tasks that wait for a permit. Each class of task has a sorted set for each model.
--
-- Those sets are the truth, and all that earlier releases know. Within a priority, the tasks without a tenant
-- rank first, so a range of scores finds them. A tenant's tasks are found through an index, `by_tenant`, whose
-- members sort by priority, tenant, class and age. An entry whose task has left is dropped when it is met.
--
-- A `place` is what is known of a parked task without reading it: id, class, rank, and its `entry` in the index.
local catalog = require 'catalog'
local shares = require 'shares'
local tasks = require 'tasks'

-- `effort_left` bounds how many entries, tenants and tasks one script passes over.
local parking = {TENANTS_FROM = 5e12, effort_left = 256}

function parking.key(class, model) return catalog.permits_key('parked:' .. class, model) end

local function entry_prefix(like, tenant) return like.priority .. '\0' .. tenant .. '\0' end

local function first_entry(like, prefix)
  local index = catalog.permits_key('by_tenant', like.model)
  return redis.call('ZRANGE', index, '[' .. prefix, '(' .. prefix .. '\255', 'BYLEX', 'LIMIT', 0, 1)[1]
end

function parking.add(task, class)
  local rank = tasks.rank(task) + (task.tenant and parking.TENANTS_FROM or 0)
  redis.call('ZADD', parking.key(class, task.model), rank, task.id)
  if not task.tenant then return end
  local index, turns = catalog.permits_key('by_tenant', task.model), shares.key('turns', task)
  redis.call('ZADD', index, 0, entry_prefix(task, task.tenant) .. string.format('%s %.0f %s', class, rank, task.id))
  redis.call('ZADD', turns, 'NX', (shares.time(task, task.tenant)), task.tenant)
  shares.written[index], shares.written[turns] = true, true
end

-- A tenant that has no entry left stops waiting for a turn.
function parking.remove(like, place)
  redis.call('ZREM', parking.key(place.class, like.model), place.id)
  if not place.entry then return end
  redis.call('ZREM', catalog.permits_key('by_tenant', like.model), place.entry)
  if not first_entry(like, entry_prefix(like, place.tenant)) then
    redis.call('ZREM', shares.key('turns', like), place.tenant)
  end
end

-- Returns the place of the first task of a class, optionally within a range of ranks.
function parking.first(class, model, from, to)
  local key = parking.key(class, model)
  local first = redis.call('ZRANGE', key, from or '-inf', to or '+inf', 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')
  return first[1] and {id = first[1], class = class, rank = tonumber(first[2])}
end

-- Returns the place of the tenant's first task of a class.
function parking.first_of(like, tenant, class)
  if tenant == shares.NO_TENANT then
    local from = tasks.PRIORITY_RANK[like.priority]
    return parking.first(class, like.model, from, from + parking.TENANTS_FROM)
  end
  while parking.effort_left > 0 do
    local entry = first_entry(like, entry_prefix(like, tenant) .. class)
    if not entry then return end
    local rank, id = entry:match('(%d+) (%S+)$')
    local place = {id = id, class = class, rank = tonumber(rank), tenant = tenant, entry = entry}
    if redis.call('ZSCORE', parking.key(class, like.model), id) then return place end
    parking.remove(like, place)
    parking.effort_left = parking.effort_left - 1
  end
end

-- Returns the task that is first in line, by `first(class)`, among those whose class is `eligible`.
-- The second result says whether there is any task at all.
function parking.first_in_line(eligible, first)
  local best, any
  for class, is_eligible in pairs(eligible) do
    local place = first(class)
    any = any or place
    if place and is_eligible and not (best and best.rank <= place.rank) then best = place end
  end
  return best, any
end

-- Like `first_in_line`, for the tenant whose turn it is. The others wait even if none of its tasks is eligible,
-- or small jobs would always get the permit that slices leave free, whatever their tenant's weight.
-- With `may_skip`, such a tenant is passed over, and keeps its place.
function parking.next_turn(like, eligible, may_skip)
  local function first_in_line_of(tenant)
    return parking.first_in_line(eligible, function(class) return parking.first_of(like, tenant, class) end)
  end
  local turns, skipped, best, any = shares.key('turns', like), 0, first_in_line_of(shares.NO_TENANT)
  local time = (best or any and not may_skip) and shares.time(like, shares.NO_TENANT) or math.huge
  while parking.effort_left > 0 do
    local first = redis.call('ZRANGE', turns, skipped, skipped, 'WITHSCORES')
    if not first[1] or tonumber(first[2]) >= time then break end
    local place, waits = first_in_line_of(first[1])
    if place or waits and not may_skip then
      best, time = place, tonumber(first[2])
      break
    end
    if waits then skipped = skipped + 1 elseif parking.effort_left > 0 then redis.call('ZREM', turns, first[1]) end
    parking.effort_left = parking.effort_left - 1
  end
  if time < math.huge and skipped == 0 then shares.set_clock(like, time) end
  return best, time < math.huge
end

-- Forgets who was served how much. That is right once nobody waits.
function parking.start_afresh(model)
  local keys = {catalog.permits_key('by_tenant', model)}
  for priority in pairs(tasks.PRIORITY_RANK) do
    local like = {model = model, priority = priority}
    keys[#keys + 1], keys[#keys + 2] = shares.key('turns', like), shares.key('served', like)
  end
  redis.call('UNLINK', unpack(keys))
end

return parking
