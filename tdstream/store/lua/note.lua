-- Records a failed solve or a designer's review beside a model's estimate, and wakes those who wait.
local model, news, field, text = KEYS[2], KEYS[3], ARGV[3], ARGV[4]
if fenced_out(ARGV[2]) then return FENCED end
if redis.call('HEXISTS', model, 'version') == 0 then return redis.error_reply('GONE the model') end
redis.call('HSET', model, field, text)
redis.call('XADD', news, 'MAXLEN', 1, '*', field, 1)
return 1
