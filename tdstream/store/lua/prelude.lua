-- Goes before every shard script. KEYS[1] is the shard's head and ARGV[1] the stream's id.
-- Lua rolls nothing back, so each script makes all its checks before its first write.
local head = KEYS[1]
if redis.call('HGET', head, 'stream') ~= ARGV[1] then return redis.error_reply('GONE the stream') end

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function number(field) return tonumber(redis.call('HGET', head, field) or 0) end

-- An empty token stands for a caller that needs no lease.
local function fenced_out(token) return token ~= '' and redis.call('HGET', head, 'token') ~= token end
local FENCED = redis.error_reply('FENCED another learner has the shard')

-- A log carries a consumer group that nobody reads. An XADD makes a deleted log again without it, which shows the loss.
local function mark(log)
  redis.call('XGROUP', 'CREATE', log, 'tdstream', '$', 'MKSTREAM')
  redis.call('HSET', head, 'remade', redis.call('HEXISTS', head, 'remade') == 1 and now_ms() or 0)
end

-- The log's length, its count of entries ever added, and its newest id. Makes the log again if someone deleted it.
local function log_counts(log)
  if redis.call('EXISTS', log) == 0 then mark(log) end
  local reply, info = redis.pcall('XINFO', 'STREAM', log, 'FULL', 'COUNT', 1), {}
  if reply.err then reply = redis.call('XINFO', 'STREAM', log) end -- fakeredis; this form copies two entries
  for i = 1, #reply, 2 do info[reply[i]] = reply[i + 1] end
  local groups = info['groups']
  if (type(groups) == 'table' and #groups or groups) == 0 then mark(log) end
  return info['length'], info['entries-added'], info['last-generated-id']
end

-- Writes the field, value pairs that end ARGV.
local function put_chunks(key, first)
  for i = first, #ARGV, 2 do redis.call('HSET', key, ARGV[i], ARGV[i + 1]) end
end

-- Deletes some of the chunks that neither the hash's `live` list nor a field of `kept` names.
-- Returns 1 if there may be more.
local function sweep(key, kept)
  local live, deleted = {}, 0
  for _, blob in ipairs(kept and redis.call('HKEYS', kept) or {}) do live[blob] = true end
  for blob in string.gmatch(redis.call('HGET', key, 'live') or '', '%S+') do live[blob] = true end
  for _, field in ipairs(redis.call('HKEYS', key)) do
    local blob = string.match(field, '^chunk:(%w+):')
    if blob and not live[blob] then
      redis.call('HDEL', key, field)
      deleted = deleted + 1
      if deleted == 32 then return 1 end
    end
  end
  return 0
end
