-- Asks the shard's learner to cover everything now in the log. Returns the log's newest id.
local log, requests, model, others = KEYS[2], KEYS[3], ARGV[2], ARGV[3]
local _, _, newest = log_counts(log)
redis.call('XADD', requests, 'MAXLEN', 256, '*', 'model', model, 'through', newest .. others)
return newest
