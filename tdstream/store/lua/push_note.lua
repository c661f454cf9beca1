-- Stores what is known of a log, and drops older notes, unless another note was stored since the caller looked.
local pushes, revision, field, note = KEYS[2], tonumber(ARGV[2]), ARGV[3], ARGV[4]
if tonumber(redis.call('HGET', pushes, 'notes') or 0) ~= revision then
  return redis.call('HGET', pushes, field) == note and 1 or 0
end
redis.call('HSET', pushes, 'notes', revision + 1, field, note)
for i = 5, #ARGV do redis.call('HDEL', pushes, ARGV[i]) end
return 1
