-- Adds one entry of a bulk load if it starts where the load stands. Returns the rows that the load has so far.
local log, pushes, key, first, last = KEYS[2], KEYS[3], ARGV[2], ARGV[3], ARGV[4]
local done = redis.call('HGET', pushes, key) or '0'
if done ~= first then return done end
redis.call('XADD', log, '*', unpack(ARGV, 5))
redis.call('HSET', pushes, key, last)
return last
