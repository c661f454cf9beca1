-- Asks the shard's learner to cover everything now in the log. Returns the log's newest id.
local log, requests, model, others, most = KEYS[2], KEYS[3], ARGV[2], ARGV[3], ARGV[4]
local _, _, newest = log_counts(log)
redis.call('XADD', requests, 'MAXLEN', most, '*', 'model', model, 'through', newest .. others)
return newest
