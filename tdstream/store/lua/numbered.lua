-- Adds a numbered batch unless its number is used and it is no resend. Numbers are padded, and compared as text.
local log, receipts, order, names = KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local name, sequence, digest, call, most_receipts, most_names = unpack(ARGV, 2, 7)
local function get(field) return redis.call('HGET', receipts, field) or '' end
local function raise(field, value) if value > get(field) then redis.call('HSET', receipts, field, value) end end

if get('prepared') == '' then return 'unprepared' end
redis.call('ZADD', names, now_ms(), name)
if redis.call('ZCARD', names) > tonumber(most_names) then
  local oldest = redis.call('ZPOPMIN', names)[1]
  redis.call('HDEL', receipts, oldest .. ':highest', oldest .. ':forgotten', oldest .. ':contested')
end

local field = name .. ':' .. sequence
local receipt = get(field)
local is_resend = string.sub(receipt, 1, #digest) == digest and sequence > get(name .. ':contested')
if receipt == '' and sequence > get(name .. ':forgotten') then
  receipt = digest .. call
  redis.call('HSET', receipts, field, receipt)
  raise(name .. ':highest', sequence)
  if redis.call('RPUSH', order, field) > tonumber(most_receipts) then
    local oldest = redis.call('LPOP', order)
    local whose, which = string.match(oldest, '(.+):(.+)')
    redis.call('HDEL', receipts, oldest)
    if redis.call('ZSCORE', names, whose) then raise(whose .. ':forgotten', which) end
  end
elseif receipt ~= digest .. call and not is_resend then
  raise(name .. ':contested', get(name .. ':highest'))
  return 'refused'
end
redis.call('XADD', log, '*', unpack(ARGV, 8))
return receipt == digest .. call and 'new' or 'resend'
