-- Switches the shard to a new checkpoint, then trims behind it. Returns 1 if old chunks remain to be swept.
-- It returns -1 instead if the commit names a pin, and there has been another since.
local chunks, log = KEYS[2], KEYS[3]
local token, previous, commit, manifest, live, position, seen, keep_from, learned_bytes, pin, staged = unpack(ARGV, 2, 12)
if fenced_out(token) then return FENCED end
local current = redis.call('HGET', head, 'commit') or ''
if current == commit then return 1 end -- a resend after a lost reply
if current ~= previous then return redis.error_reply('ROLLEDBACK the previous checkpoint is gone') end
for field in string.gmatch(staged, '%S+') do
  if redis.call('HEXISTS', chunks, field) == 0 then return redis.error_reply('ROLLEDBACK staged chunks are gone') end
end
if pin ~= '' and tonumber(pin) ~= number('pin') then return -1 end
local _, _, newest = log_counts(log)

local backlog = newest == position and 0 or math.max(0, number('backlog') - learned_bytes)
put_chunks(chunks, 13)
redis.call('HSET', chunks, 'live', live)
redis.call('HSET', head, 'commit', commit, 'manifest', manifest, 'seen', seen, 'backlog', backlog)
if number('hold') > now_ms() then return 0 end -- a backup is reading
redis.call('XTRIM', log, 'MINID', keep_from)
return sweep(chunks)
