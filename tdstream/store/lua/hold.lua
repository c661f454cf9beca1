-- Stops commits from trimming and sweeping for a while.
-- Returns 1 if a hold was already in force, then the log's end and the bulk loads' progress at one moment.
local held = number('hold') > now_ms()
local _, added, newest = log_counts(KEYS[2])
redis.call('HSET', head, 'hold', now_ms() + ARGV[2])
return {held and 1 or 0, added, newest, redis.call('HGETALL', KEYS[3])}
