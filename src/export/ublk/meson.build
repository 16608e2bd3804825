export_ublk_needs = [core, dependency('liburing')]
export_ublk_library = static_library('export_ublk',
  files(
    'control.c',
    'server.c',
  ),
  c_args: strict_warnings, dependencies: export_ublk_needs)
export_ublk = declare_dependency(link_with: export_ublk_library, dependencies: export_ublk_needs)
