-- Counts bytes that a writer is about to add. Returns the log's newest id, or nothing while the backlog is over its cap.
local log, bytes, cap = KEYS[2], ARGV[2], tonumber(ARGV[3])
local _, added, newest = log_counts(log)
if number('backlog') > cap then
  if added > number('seen') then return false end
  redis.call('HSET', head, 'backlog', 0) -- all of it was reserved by writers that never sent it
end
if bytes ~= '0' then redis.call('HINCRBY', head, 'backlog', bytes) end
return newest
