server_needs = [engine, export_direct, export_nbd, dependency('jansson'), dependency('libsystemd')]
server_library = static_library('server',
  files(
    'background.c',
    'commands.c',
    'control.c',
    'errand.c',
    'json_text.c',
    'keeper.c',
    'lifeline.c',
    'progress.c',
    'server.c',
    'stand_in.c',
    'status.c',
    'stop.c',
    'syncer.c',
    'uri.c',
    'way_direct.c',
    'way_nbd.c',
    'ways.c',
    'worker.c',
  ),
  c_args: strict_warnings, dependencies: server_needs)
server = declare_dependency(link_with: server_library, dependencies: server_needs)
