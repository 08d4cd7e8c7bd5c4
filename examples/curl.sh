#!/bin/sh
# Submits a job, follows it and fetches its result. Run `tritonq up` first.
set -eu
gateway=${GATEWAY:-http://127.0.0.1:8080}

call() {
  curl --silent --show-error --fail-with-body --header "Authorization: Bearer ${TOKEN:-}" "$@"
}

status=$(call "$gateway/v2/models/double/jobs" --header 'Content-Type: application/json' --data '{
  "inputs": [{"name": "X", "datatype": "FP32", "shape": [2, 4], "data": [1, 2, 3, 4, 5, 6, 7, 8]}],
  "options": {"metadata": {"from": "curl"}}
}') || { echo "$status" >&2; exit 1; }
id=$(printf %s "$status" | cut -d '"' -f 4)  # Or: jq -r .id

# The events end when the job does.
call --no-buffer "$gateway/v2/jobs/$id/events" >&2

call "$gateway/v2/jobs/$id/result"
