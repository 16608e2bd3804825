writeback_library = static_library('writeback',
  files(
    'check.c',
    'cluster.c',
    'device.c',
    'flusher.c',
    'pacing.c',
    'port.c',
    'throttle.c',
    'writeback.c',
    'zeroing.c',
  ),
  c_args: strict_warnings, dependencies: cache)
writeback = declare_dependency(link_with: writeback_library, dependencies: cache)
