-- Writes chunks that nothing refers to yet.
if fenced_out(ARGV[2]) then return FENCED end
put_chunks(KEYS[2], 3)
return 1
