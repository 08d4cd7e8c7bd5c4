-- The files of this folder stand, in order, before every script, less the functions that it does not call.
--
-- ARGV[1] is the key prefix, ARGV[2] the named arguments as JSON, and the rest are blobs.
-- Times are milliseconds on Redis's clock.

local FORMAT = 1
local call, encode, decode = redis.call, cjson.encode, cjson.decode
local prefix, args = ARGV[1], decode(ARGV[2])
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function blob(number) return ARGV[number + 2] end

-- A user's text only ever comes last in a key, so no name can pose as another key.
local function key(kind, name) return name and prefix .. kind .. ':' .. name or prefix .. kind end

local function keys_of(kind, names)
  local start, keys = key(kind, ''), {}
  for i, name in ipairs(names) do keys[i] = start .. name end
  return keys
end

local function get_json(name)
  local text = call('GET', name)
  return text and decode(text) or nil
end

local function due(zset, limit)
  return call('ZRANGE', zset, '-inf', now, 'BYSCORE', 'LIMIT', 0, limit)
end

local entries = {}
-- What the workers published about a model, or false.
local function catalogued(model)
  if entries[model] == nil then
    local text = call('HGET', key('catalogue'), model)
    entries[model] = text and decode(text)
  end
  return entries[model]
end

local function queue_of(model)
  local entry = catalogued(model)
  return entry and entry.queue or 'default'
end

-- Redis's used memory and its ceiling, or nothing where an ACL hides them.
local function memory()
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then return end
  local function field(name)
    local _, colon = info:find('\n' .. name .. ':', 1, true)
    return colon and tonumber(info:match('%d+', colon)) or 0
  end
  local ceiling = field('maxmemory')
  return field('used_memory') - field('mem_not_counted_for_evict'),
    ceiling > 0 and ceiling or field('total_system_memory') / 2
end
