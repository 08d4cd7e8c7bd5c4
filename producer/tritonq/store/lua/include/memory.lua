local memory = {}

-- Returns the bytes that Redis uses and the most that it may use, or nothing if an ACL hides them.
function memory.usage()
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then return end
  local function field(name)
    local _, colon = info:find('\n' .. name .. ':', 1, true)
    return colon and tonumber(info:match('%d+', colon)) or 0
  end
  local maxmemory = field('maxmemory')
  return field('used_memory') - field('mem_not_counted_for_evict'),
    maxmemory > 0 and maxmemory or field('total_system_memory') / 2
end

return memory
