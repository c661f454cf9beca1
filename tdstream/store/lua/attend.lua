-- Marks a learner, if one is named, as alive for a while, and forgets the dead. Returns the live ones.
local learners, learner, lifetime = KEYS[2], ARGV[2], ARGV[3]
local now, live = now_ms(), {}
if learner ~= '' then redis.call('HSET', learners, learner, now + lifetime) end
local all = redis.call('HGETALL', learners)
for i = 1, #all, 2 do
  if tonumber(all[i + 1]) > now then live[#live + 1] = all[i] else redis.call('HDEL', learners, all[i]) end
end
return live
