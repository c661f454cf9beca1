-- Adds episodes' returns to a policy version's. It keeps the newest of each version, and the newest versions.
local model, version, returns = KEYS[2], ARGV[2], ARGV[3]
local most_episodes, most_versions = tonumber(ARGV[4]), tonumber(ARGV[5])
if redis.call('HEXISTS', model, 'version') == 0 then return redis.error_reply('GONE the model') end

local field, kept = 'returns:' .. version, {}
for each in string.gmatch((redis.call('HGET', model, field) or '') .. ' ' .. returns, '%S+') do
  kept[#kept + 1] = each
end
local is_new = redis.call('HSET', model, field, table.concat(kept, ' ', math.max(1, #kept - most_episodes + 1))) == 1

if is_new then
  local versions, best = {}, redis.call('HGET', model, 'best_version')
  for each in string.gmatch((redis.call('HGET', model, 'tried') or '') .. ' ' .. version, '%S+') do
    versions[#versions + 1] = each
  end
  if #versions > most_versions then
    redis.call('HDEL', model, 'returns:' .. table.remove(versions, versions[1] == best and 2 or 1))
  end
  redis.call('HSET', model, 'tried', table.concat(versions, ' '))
end
return 1
