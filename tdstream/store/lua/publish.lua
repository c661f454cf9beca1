-- Switches a model to a new estimate and wakes those who wait for one.
-- Returns the version (0 if another publisher swept the staged chunks) and 1 if old chunks remain to be swept.
local model, news = KEYS[2], KEYS[3]
local token, record, blob, staged = unpack(ARGV, 2, 5)
if fenced_out(token) then return FENCED end
if redis.call('HEXISTS', model, 'version') == 0 then return redis.error_reply('GONE the model') end
for field in string.gmatch(staged, '%S+') do
  if redis.call('HEXISTS', model, field) == 0 then return {0, 0} end
end

put_chunks(model, 6)
redis.call('HSET', model, 'record', record, 'live', blob)
redis.call('HDEL', model, 'failure')
local version = redis.call('HINCRBY', model, 'version', 1)
redis.call('XADD', news, 'MAXLEN', 1, '*', 'version', version)
return {version, sweep(model)}
