-- Chooses the process that keeps the catalog for one pool of Triton replicas. Each stands every second.
-- The leader stays until it falls silent, or another reaches more replicas, or as many with newer settings.
-- Arguments: candidate (a `Candidate`). Returns the fields of a `Leadership` to the leader, and nothing to the rest.
local catalog = require 'catalog'
local script = require 'script'

local TERM, SETTINGS = 5000, catalog.settings_key()
local candidate = script.args.candidate
local LEADER, USED = script.key('discovery:leader', candidate.pool), script.key('discovery:used', candidate.pool)

-- The newest settings are those of the worker that started last, for as long as some worker has them.
local function newest_settings()
  local newest, read_at = script.get_json(SETTINGS), script.now - candidate.settings_age_ms
  if newest and newest.digest ~= candidate.settings and newest.read_at >= read_at then return newest.digest end
  read_at = math.max(read_at, newest and newest.read_at or 0)
  redis.call('SET', SETTINGS, cjson.encode({digest = candidate.settings, read_at = read_at}), 'PX', TERM)
  return candidate.settings
end

local digest, leader = newest_settings(), script.get_json(LEADER)
local function rank(process) return 2 * process.replicas_up + (process.settings == digest and 1 or 0) end

local stays = leader and leader.id == candidate.id
if leader and not stays and rank(candidate) <= rank(leader) then
  if #candidate.used > 0 then
    redis.call('SADD', USED, unpack(candidate.used))
    redis.call('PEXPIRE', USED, TERM)
  end
  return false
end

local used = redis.call('SMEMBERS', USED)
if #used > 0 then redis.call('DEL', USED) end
local record = {id = candidate.id, replicas_up = candidate.replicas_up, settings = candidate.settings}
redis.call('SET', LEADER, cjson.encode(record), 'PX', TERM)
return {stays and 0 or 1, candidate.settings == digest and 1 or 0, redis.call('HLEN', catalog.KEY), used}
