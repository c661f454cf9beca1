-- Stops commits from letting go of entries for a while; a lifetime of 0 ends that. The field changes each time.
local ends = now_ms() + ARGV[2]
redis.call('HSET', head, 'pin', ends == number('pin') and ends - 1 or ends)
return 1
