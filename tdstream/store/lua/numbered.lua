-- Adds a numbered batch unless its number is used and it is no resend. Numbers are padded, and compared as text.
local log, receipts, order, names = KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local name, sequence, digest, call, most_receipts, most_names, bucket_digits, bucket_size = unpack(ARGV, 2, 9)
local function get(field) return redis.call('HGET', receipts, field) or '' end
local function raise(field, value) if value > get(field) then redis.call('HSET', receipts, field, value) end end

-- Of a name that is no longer among `names`, only the highest forgotten number stays, as in `RetiredNames`.
local function bucket_of(whose)
  return string.sub(whose, 1, tonumber(bucket_digits)) .. ':retired', ' ' .. string.sub(whose, bucket_digits + 1)
end
local function retired(whose)
  local bucket, key = bucket_of(whose)
  local number = string.match(get(bucket), key .. '(%d+)')
  return number and string.rep('0', 19 - #number) .. number or ''
end
local function retire(whose, number)
  if number <= retired(whose) then return end
  local bucket, key = bucket_of(whose)
  local records = string.gsub(get(bucket), key .. '%d+', '') .. key .. string.match(number, '^0*(%d+)')
  redis.call('HSET', receipts, bucket, string.sub(records, -tonumber(bucket_size)))
end

if get('prepared') == '' then return 'unprepared' end
if redis.call('ZADD', names, now_ms(), name) == 1 then
  raise(name .. ':forgotten', retired(name))
  raise(name .. ':highest', get(name .. ':forgotten'))
end
local forgotten = get(name .. ':forgotten')
if redis.call('ZCARD', names) > tonumber(most_names) then
  local oldest = redis.call('ZPOPMIN', names)[1]
  retire(oldest, get(oldest .. ':forgotten'))
  redis.call('HDEL', receipts, oldest .. ':highest', oldest .. ':forgotten', oldest .. ':contested')
end

local field = name .. ':' .. sequence
local receipt = get(field)
local is_resend = string.sub(receipt, 1, #digest) == digest and sequence > get(name .. ':contested')
if receipt == '' and sequence > forgotten then
  receipt = digest .. call
  redis.call('HSET', receipts, field, receipt)
  raise(name .. ':highest', sequence)
  if redis.call('RPUSH', order, field) > tonumber(most_receipts) then
    local oldest = redis.call('LPOP', order)
    local whose, which = string.match(oldest, '(.+):(.+)')
    redis.call('HDEL', receipts, oldest)
    if redis.call('ZSCORE', names, whose) then raise(whose .. ':forgotten', which) else retire(whose, which) end
  end
elseif receipt ~= digest .. call and not is_resend then
  raise(name .. ':contested', get(name .. ':highest'))
  return 'refused'
end
redis.call('XADD', log, '*', unpack(ARGV, 10))
return receipt == digest .. call and 'new' or 'resend'
