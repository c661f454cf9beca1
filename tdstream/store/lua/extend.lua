-- Gives a refilled log the counters of its original.
log_counts(KEYS[2])
redis.call('XSETID', KEYS[2], ARGV[2], 'ENTRIESADDED', ARGV[3])
return 1
