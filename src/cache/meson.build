cache_library = static_library('cache',
  files(
    'arena.c',
    'budget.c',
    'cache.c',
    'check.c',
    'cold_copy.c',
    'index.c',
    'lease.c',
    'occupancy.c',
    'pageout.c',
    'pool.c',
    'ranges.c',
    'reader.c',
    'rebuild.c',
  ),
  c_args: strict_warnings, dependencies: store)
cache = declare_dependency(link_with: cache_library, dependencies: store)
