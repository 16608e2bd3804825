export_direct_library = static_library('export_direct',
  files(
    'message.c',
    'server.c',
  ),
  c_args: strict_warnings, dependencies: core)
export_direct = declare_dependency(link_with: export_direct_library, dependencies: core)
