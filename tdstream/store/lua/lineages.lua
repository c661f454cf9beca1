-- The lineage of each model whose key is given. As a script it runs only on a primary, so it is never an old one.
local found = {}
for i = 2, #KEYS do found[i - 1] = redis.call('HGET', KEYS[i], 'lineage') or '' end
return found
