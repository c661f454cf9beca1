-- Adds entries from a backup. Each comes as its id, a count of words, and that many field names and values.
local at = 2
while at <= #ARGV do
  local last = at + 1 + ARGV[at + 1]
  redis.call('XADD', KEYS[2], ARGV[at], unpack(ARGV, at + 2, last))
  at = last + 1
end
return 1
