-- Nothing -> queued, for jobs that share their options. Each joins an unclaimed task, or opens one.
-- Arguments: shared (the fields that all the records have), jobs (each one's own fields, with either
--   `blob`, its only block, or `fields`, the size of its uploaded input hash), limits, replicated.
-- Returns JSON: ids (of the jobs up to the first that is refused), and refused (that one's {outcome}).

local SMALL_ROWS = 256
local SHARED = {jobs = 512, rows = 1024, bytes = 8 * 1024 * 1024}
local shared = args.shared

local function is_small(new) return new.rows <= SMALL_ROWS and new.blocks == 1 and not new.sequences end

local inputs = {ids = {}, blobs = {}}
local function take_input(new)
  local entry = new.lengths and catalogued(shared.model)
  if entry and entry.max_batch_size and entry.max_batch_size > 0 then
    return {outcome = 'uneven'}
  elseif new.blob then
    local refused = refusal(shared.priority, new.bytes)
    if refused then return refused end
    inputs.ids[#inputs.ids + 1], inputs.blobs[#inputs.blobs + 1] = new.id, blob(new.blob)
  elseif call('HLEN', key('input', new.id)) == new.fields then
    call('PERSIST', key('input', new.id))
  else
    return {outcome = 'upload_lost'}
  end
end

local function new_job(new)
  local job = {
    format = FORMAT, created_at = now, run = 0, rows_done = 0, rows_failed = 0, done = {},
    rows = new.rows, blocks = new.blocks, lengths = new.lengths, sequences = new.sequences,
    idempotency = new.idempotency, fingerprint = new.fingerprint,
  }
  for name, value in pairs(shared) do job[name] = value end
  if job.idempotency then call('SET', key('idempotency', job.idempotency), new.id) end
  return as_job(job, new.id)
end

local by_rows = {}
local function make_record(new)
  local plain = is_small(new) and not (new.idempotency or new.lengths)
  local job = plain and by_rows[new.rows] or new_job(new)
  if plain then by_rows[new.rows] = job end
  local metadata = new.metadata and '"metadata":' .. encode(new.metadata) .. ',' or ''
  stand_for(job, new.id, string.format('{"id":"%s","bytes":%d,%s\n', new.id, new.bytes, metadata))
end

local function share_tasks(small)
  local open_key = key('open', redis.sha1hex(FORMAT .. shared.priority .. shared.request .. shared.model))
  local open, members = get_json(open_key) or {}, {}
  local gap = now - (open.joined_at or 0)
  if open.task and call('EXISTS', key('task', open.task)) == 0 then open = {} end
  for _, new in ipairs(small) do
    if not (open.task and open.jobs < SHARED.jobs and open.rows + new.rows <= SHARED.rows
        and open.bytes + new.bytes <= SHARED.bytes) then
      add_members(open.task, members)
      local task = new_task(shared, {})
      task.open = open_key
      offer(task)
      open, members = {task = task.id, jobs = 0, rows = 0, bytes = 0}, {}
    end
    members[#members + 1] = {new.id, 1, 0, new.rows}
    open.jobs, open.rows, open.bytes = open.jobs + 1, open.rows + new.rows, open.bytes + new.bytes
  end
  add_members(open.task, members)
  open.gap, open.joined_at = gap, now
  call('SET', open_key, encode(open))
end

-- These ids exist only if this very call is a repeat, so one command can usually say that none does.
local ids = {}
for i, new in ipairs(args.jobs) do ids[i] = new.id end
if call('EXISTS', unpack(keys_of('job', ids))) == 0 then
  for _, id in ipairs(ids) do loaded[id] = false end
end

local reply, taken, small = {ids = {}}, {}, {}
for i, new in ipairs(args.jobs) do
  local answer = repeated(new) or take_input(new)
  if new.fields then
    call('HDEL', key('uploads'), new.id)
    if answer and answer.id ~= new.id then call('UNLINK', key('input', new.id)) end
  end
  if answer and answer.outcome ~= 'stored' then
    reply.refused = answer
    break
  end
  reply.ids[i] = answer and answer.id or new.id
  if not answer then
    make_record(new)
    taken[#taken + 1] = new
  end
end

set_each('input', inputs.ids, inputs.blobs)
for _, new in ipairs(taken) do
  local job = loaded[new.id]
  if not job.state then start_run(job) end
  if is_small(new) then small[#small + 1] = new else offer(new_task(job, {{job.id, 1, 0, job.rows}}, job)) end
end
if #small > 0 then share_tasks(small) end
-- WAIT only covers a connection's own writes, and a repeated submit has none.
if args.replicated then call('SET', key('replicated'), now, 'PX', 1000) end
return encode(reply)
