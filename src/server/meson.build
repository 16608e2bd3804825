server_needs = [engine, export_nbd, dependency('jansson')]
server_library = static_library('server',
  files(
    'commands.c',
    'control.c',
    'json_text.c',
    'progress.c',
    'server.c',
    'status.c',
    'stop.c',
    'syncer.c',
    'uri.c',
    'way_nbd.c',
    'ways.c',
    'worker.c',
  ),
  c_args: strict_warnings, dependencies: server_needs)
server = declare_dependency(link_with: server_library, dependencies: server_needs)
