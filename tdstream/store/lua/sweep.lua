-- Goes on with a sweep that a commit left unfinished, or sweeps a model's estimates.
if fenced_out(ARGV[2]) then return FENCED end
if not KEYS[3] and number('hold') > now_ms() then return 0 end
return sweep(KEYS[2], KEYS[3])
