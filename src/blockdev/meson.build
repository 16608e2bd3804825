device_needs = [engine, dependency('blkid'), dependency('mount')]
device_library = static_library('device',
  files(
    'attachment.c',
    'filesystem.c',
    'layers.c',
    'loopdev.c',
    'mount_sweep.c',
    'mounting.c',
    'page_cache.c',
    'partitions.c',
    'program.c',
    'rights.c',
    'tuning.c',
    'users.c',
  ),
  c_args: strict_warnings, dependencies: device_needs)
device = declare_dependency(link_with: device_library, dependencies: device_needs)
