-- Does nothing, but a full server refuses it.
return 1
