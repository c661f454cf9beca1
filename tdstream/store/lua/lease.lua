-- Takes a free lease, or renews or gives up the caller's own. Returns 1 if the caller held or took it.
-- The token fences until someone replaces it; the expiry only says when they may.
local action, token, owner, lifetime = ARGV[2], ARGV[3], ARGV[4], ARGV[5]
if fenced_out(token) and (action ~= 'take' or number('expires') > now_ms()) then return 0 end
if action == 'release' then
  redis.call('HDEL', head, 'token', 'owner', 'expires')
else
  redis.call('HSET', head, 'token', token, 'owner', owner, 'expires', now_ms() + lifetime)
end
return 1
