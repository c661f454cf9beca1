-- Adds one entry of a bulk load if the load stands where the entry starts. Returns where it stands, and 1 if added.
local log, pushes, load, before, after = KEYS[2], KEYS[3], ARGV[2], ARGV[3], ARGV[4]
local tally = redis.call('HGET', pushes, load) or ''
if tally ~= before then return {tally, 0} end
redis.call('XADD', log, '*', unpack(ARGV, 5))
redis.call('HSET', pushes, load, after)
return {after, 1}
