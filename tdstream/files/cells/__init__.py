"""One chunk of one column, turned into an array. An InputError from here counts rows within the chunk."""
