blockdev_needs = [runtime, dependency('blkid'), dependency('mount')]
blockdev_library = static_library('blockdev',
  files(
    'attachment.c',
    'device.c',
    'filesystem.c',
    'loopdev.c',
    'mounting.c',
    'rights.c',
  ),
  c_args: strict_warnings, dependencies: blockdev_needs)
blockdev = declare_dependency(link_with: blockdev_library, dependencies: blockdev_needs)
