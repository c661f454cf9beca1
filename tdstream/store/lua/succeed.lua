-- Replaces a model's lineage if it still reads as the caller saw it, and keeps just the designs that it names.
local model, token, old, new = KEYS[2], unpack(ARGV, 2, 4)
if fenced_out(token) then return FENCED end
if redis.call('HEXISTS', model, 'version') == 0 then return redis.error_reply('GONE the model') end
if (redis.call('HGET', model, 'lineage') or '') ~= old then return 0 end

put_chunks(model, 5)
redis.call('HSET', model, 'lineage', new)
for _, field in ipairs(redis.call('HKEYS', model)) do
  local variant = string.match(field, '^design:(%w+)$')
  if variant and not string.find(new, variant, 1, true) then redis.call('HDEL', model, field) end
end
return 1
