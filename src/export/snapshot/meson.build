export_snapshot_library = static_library('export_snapshot',
  files(
    'link.c',
    'remote.c',
    'responder.c',
  ),
  c_args: strict_warnings, dependencies: core)
export_snapshot = declare_dependency(link_with: export_snapshot_library, dependencies: core)
