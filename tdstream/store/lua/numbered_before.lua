-- Marks the numbers that were used before there were receipts, unless another sender has done so.
local receipts, names = KEYS[2], KEYS[3]
if redis.call('HSETNX', receipts, 'prepared', 1) == 0 then return 0 end
for i = 2, #ARGV, 2 do
  redis.call('ZADD', names, 0, ARGV[i])
  redis.call('HSET', receipts, ARGV[i] .. ':forgotten', ARGV[i + 1], ARGV[i] .. ':highest', ARGV[i + 1])
end
return 1
