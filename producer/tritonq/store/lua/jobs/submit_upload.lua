-- Stores a job whose input has been uploaded, or turns its draft into the job. A refusal discards the upload.
-- Arguments and reply: as for `submit.lua`, with one job and no blob.
local admission = require 'admission'
local new_jobs = require 'new_jobs'
local objects = require 'objects'
local records = require 'records'
local script = require 'script'
local uploads = require 'uploads'

local new = script.args.jobs[1]
local answer = admission.duplicate(new) or new_jobs.uneven_refusal(new)
  or not uploads.is_complete(new) and {outcome = 'upload_lost'}
redis.call('HDEL', script.key('uploads'), new.id)
if answer then
  uploads.discard(new.id)
  return new_jobs.conclude(answer.outcome == 'stored' and {ids = {answer.id}} or {ids = {}, refused = answer})
end

redis.call('PERSIST', script.key('input', new.id))
if script.args.common.payload then objects.keep_listed(script.args.common.payload, new.id) end
new_jobs.take_idempotency_key(new)
local draft = records.find(new.id)
if draft then
  uploads.submit_draft(draft, new)
else
  new_jobs.add(new_jobs.group(new), new)
  new_jobs.enqueue({new})
end
return new_jobs.conclude({ids = {new.id}})
