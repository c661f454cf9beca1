from tdstream.jit.tiers import tiers

tiers.compile_from_now()  # or else a timed run might be the one that compiles
