-- Replaces a model's best policy, unless another worker has replaced it first.
local model, old, new, policy = KEYS[2], ARGV[2], ARGV[3], ARGV[4]
if redis.call('HEXISTS', model, 'version') == 0 then return redis.error_reply('GONE the model') end
if (redis.call('HGET', model, 'best_version') or '0') ~= old then return 0 end
redis.call('HSET', model, 'best_version', new, 'best_policy', policy)
return 1
