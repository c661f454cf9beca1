-- Replaces a stream's record if it still reads as the caller saw it. An empty text stands for no record.
-- In the same step, the models whose keys follow are marked as owing the new revision.
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
if ARGV[2] == '' then redis.call('DEL', KEYS[1]) else redis.call('SET', KEYS[1], ARGV[2]) end
for i = 2, #KEYS do redis.call('HSET', KEYS[i], 'owed', ARGV[3]) end
return 1
