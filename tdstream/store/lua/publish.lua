-- Switches a model to a new estimate, lists it among the kept ones, and wakes those who wait for one.
-- Returns the version (0 if another publisher swept the staged chunks), and the number and size of the kept estimates.
local model, news, past = KEYS[2], KEYS[3], KEYS[4]
local token, record, blob, listing, size, held_out, unscored, staged = unpack(ARGV, 2, 9)
if fenced_out(token) then return FENCED end
if redis.call('HEXISTS', model, 'version') == 0 then return redis.error_reply('GONE the model') end
for field in string.gmatch(staged, '%S+') do
  if redis.call('HEXISTS', model, field) == 0 then return {0, 0, 0} end
end

local before = redis.call('HMGET', model, 'live', 'version', 'record')
if before[1] and redis.call('HEXISTS', model, 'past_bytes') == 0 then -- format 1 listed none
  redis.call('HSET', past, before[1], before[2] .. ' ' .. before[3])
end
put_chunks(model, 10)
redis.call('HSET', model, 'record', record, 'live', blob, 'held_out', held_out, 'unscored', unscored)
redis.call('HDEL', model, 'failure')
local version = redis.call('HINCRBY', model, 'version', 1)
redis.call('HSET', past, blob, string.format('%d %s', version, listing))
redis.call('XADD', news, 'MAXLEN', 1, '*', 'version', version, 'blob', blob)
return {version, redis.call('HLEN', past), redis.call('HINCRBY', model, 'past_bytes', size)}
