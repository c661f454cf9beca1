-- Copies the next entries that plain producers sent before or during a restore onto the refilled log, and returns the
-- last one's id. When none are left, puts the refilled log in their place and returns nothing.
local refilled, log, after, most_words = KEYS[2], KEYS[3], ARGV[2], tonumber(ARGV[3])
local entries = redis.call('XRANGE', log, '(' .. after, '+', 'COUNT', 1000)
for _, entry in ipairs(entries) do
  -- An entry that is too wide to pass on is malformed, and its beginning shows that as well.
  redis.call('XADD', refilled, '*', unpack(entry[2], 1, math.min(#entry[2], most_words)))
end
if #entries == 1000 then return entries[#entries][1] end
redis.call('RENAME', refilled, log)
redis.call('HSET', head, 'remade', 0)
return false
