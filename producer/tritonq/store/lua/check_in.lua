-- Records that a worker is consuming, or that it has left.
-- Arguments: name, worker ({queues, slots, processes, ...}, or none when it leaves).

local consumed = {}
if args.worker then
  args.worker.seen_at = now
  call('HSET', key('workers'), args.name, encode(args.worker))
  call('PEXPIRE', key('workers'), WORKER_SILENCE)
  for queue in pairs(args.worker.queues) do call('SET', key('consumed', queue), 1, 'PX', WORKER_SILENCE) end
end

local workers = call('HGETALL', key('workers'))
for i = 1, #workers, 2 do
  local worker = decode(workers[i + 1])
  local gone = now - worker.seen_at >= WORKER_SILENCE or (workers[i] == args.name and not args.worker)
  if gone then call('HDEL', key('workers'), workers[i]) end
  for queue in pairs(worker.queues) do consumed[queue] = consumed[queue] or not gone end
end
for queue, still in pairs(consumed) do
  if not still then call('DEL', key('consumed', queue)) end
end
