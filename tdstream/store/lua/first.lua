-- The id of the first entry after a position. As a script it runs only on a primary, so an empty answer can be trusted.
local entry = redis.call('XRANGE', KEYS[2], '(' .. ARGV[2], '+', 'COUNT', 1)[1]
return entry and entry[1] or false
