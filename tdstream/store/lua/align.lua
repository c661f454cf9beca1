-- Makes the log's counters agree with a checkpoint after someone has deleted the log.
local log, newest, added = KEYS[2], ARGV[3], ARGV[4]
if fenced_out(ARGV[2]) then return FENCED end
local _, _, found = log_counts(log)
if found ~= ARGV[5] then return 0 end
redis.call('XSETID', log, newest, 'ENTRIESADDED', added)
return 1
