core_needs = [store, dependency('libxxhash')]
core_sources = files(
  'arena/arena.c',
  'arena/cold_copy.c',
  'arena/reader.c',
  'cache/aging.c',
  'cache/budget.c',
  'cache/cache.c',
  'cache/check.c',
  'cache/free_frames.c',
  'cache/heat.c',
  'cache/index.c',
  'cache/occupancy.c',
  'cache/pageout.c',
  'cache/ranges.c',
  'cache/rebuild.c',
  'cache/writing.c',
  'disk/compression.c',
  'disk/disk.c',
  'disk/extents.c',
  'disk/fill.c',
  'disk/meters.c',
  'disk/outer_limit.c',
  'disk/poll.c',
  'disk/read.c',
  'disk/read_pacer.c',
  'disk/readahead.c',
  'disk/request.c',
  'disk/reset.c',
  'disk/snapshots.c',
  'disk/submit.c',
  'disk/write.c',
  'disk/writers.c',
  'journal/format.c',
  'journal/recovery.c',
  'snapshot/layer.c',
  'snapshot/quota.c',
  'snapshot/snapshot.c',
  'writeback/backlog.c',
  'writeback/epochs.c',
  'writeback/flusher.c',
  'writeback/inspect.c',
  'writeback/journal_writer.c',
  'writeback/lag.c',
  'writeback/pipeline.c',
  'writeback/throttle.c',
  'writeback/writeback.c',
  'writeback/zeroing.c',
)
core_library = static_library('core', core_sources, c_args: strict_warnings, dependencies: core_needs)
core = declare_dependency(link_with: core_library, dependencies: core_needs)

# The simulator and the unit tests use the same code with its slow assertions on.
checked_core = core
if get_option('b_sanitize') == 'none'
  checked_core = declare_dependency(
    link_with: static_library('checked_core', core_sources,
      c_args: '-DWEIR_CHECKED', dependencies: core_needs, build_by_default: false),
    compile_args: '-DWEIR_CHECKED', dependencies: core_needs)
endif
