-- Gives the workers the rows of a draft that have arrived. The last block waits for the submit, so a draft
-- cannot succeed.
-- Arguments: id.
local records = require 'records'
local script = require 'script'
local slices = require 'slices'
local states = require 'states'
local uploads = require 'uploads'

local input, job = script.key('input', script.args.id), records.find(script.args.id)
local upload, index = job and job.upload, redis.call('HGET', input, 'index')
if not (upload and index) then return end

-- Redis may have lost blocks that the client has sent, so only those that are here count.
while upload.blocks < job.blocks - 1 and redis.call('HEXISTS', input, upload.blocks) == 1 do
  upload.blocks = upload.blocks + 1
end
records.save(job)

-- Admission takes an upload's missing fields for bytes that are still to come, and freed blocks are missing too.
local reserved = cjson.decode(redis.call('HGET', script.key('uploads'), job.id) or 'false')
if reserved then
  local fields = redis.call('HLEN', input) + job.blocks - upload.blocks
  reserved.bytes, reserved.fields = reserved.bytes * fields / reserved.fields, fields
  redis.call('HSET', script.key('uploads'), job.id, cjson.encode(reserved))
end

if states.is_live(job) and uploads.workers_run_drafts(job.model) then
  local rows = struct.unpack('<I4', index, 4 * upload.blocks + 1)
  upload.rows = rows - rows % upload.chunk_rows
  slices.enqueue(job)
end
