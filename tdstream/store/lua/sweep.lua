-- Goes on with a sweep that a commit or a publication left unfinished.
if fenced_out(ARGV[2]) then return FENCED end
if number('hold') > now_ms() then return 0 end
return sweep(KEYS[2])
