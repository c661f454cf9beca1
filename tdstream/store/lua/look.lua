-- One consistent view of the shard's lease, commit and log.
local length, added, newest = log_counts(KEYS[2])
local leased = number('expires') > now_ms()
local fields = redis.call('HMGET', head, 'token', 'commit', 'owner')
local owner = leased and fields[3]
return {length, added, newest, fields[1], fields[2], owner, number('backlog'), now_ms(), number('remade'), number('pin')}
