-- Removes an upload that will not be submitted, with its draft and the draft's output.
-- Arguments: id.
local script = require 'script'
local uploads = require 'uploads'

uploads.discard(script.args.id)
