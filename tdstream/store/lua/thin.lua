-- Lets go of some of a model's earlier estimates, and notes the size of the rest. Their chunks remain to be swept.
local model, past = KEYS[2], KEYS[3]
if fenced_out(ARGV[2]) then return FENCED end
if redis.call('HEXISTS', model, 'version') == 0 then return redis.error_reply('GONE the model') end
for i = 4, #ARGV do redis.call('HDEL', past, ARGV[i]) end
redis.call('HSET', model, 'past_bytes', ARGV[3])
return 1
