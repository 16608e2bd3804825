export_fuse_needs = [core, dependency('fuse3')]
export_fuse_library = static_library('export_fuse',
  files(
    'channel.c',
    'server.c',
    'staging.c',
  ),
  c_args: strict_warnings, dependencies: export_fuse_needs)
export_fuse = declare_dependency(link_with: export_fuse_library, dependencies: export_fuse_needs)
