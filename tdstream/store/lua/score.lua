-- Gives an estimate its held-out score, here and among the kept ones, unless a later one has been published.
local model, past = KEYS[2], KEYS[3]
local token, version, blob, listing, held_out = unpack(ARGV, 2, 6)
if fenced_out(token) then return FENCED end
if redis.call('HGET', model, 'version') ~= version then return 0 end
local listed = version .. ' ' .. listing
redis.call('HINCRBY', model, 'past_bytes', #listed - #(redis.call('HGET', past, blob) or ''))
redis.call('HSET', past, blob, listed)
redis.call('HSET', model, 'held_out', held_out, 'unscored', 0)
return 1
