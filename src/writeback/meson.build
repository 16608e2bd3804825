writeback_needs = [cache, dependency('libxxhash')]
writeback_library = static_library('writeback',
  files(
    'check.c',
    'cluster.c',
    'device.c',
    'epochs.c',
    'flusher.c',
    'gauges.c',
    'health.c',
    'journal.c',
    'journal_format.c',
    'journal_segments.c',
    'lag.c',
    'pacing.c',
    'port.c',
    'recovery.c',
    'throttle.c',
    'writeback.c',
    'zeroing.c',
  ),
  c_args: strict_warnings, dependencies: writeback_needs)
writeback = declare_dependency(link_with: writeback_library, dependencies: writeback_needs)
