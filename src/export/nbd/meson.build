export_nbd_needs = [core, dependency('gnutls')]
export_nbd_library = static_library('export_nbd',
  files(
    'command.c',
    'connection.c',
    'handshake.c',
    'io.c',
    'request.c',
    'server.c',
    'tls.c',
  ),
  c_args: strict_warnings, dependencies: export_nbd_needs)
export_nbd = declare_dependency(link_with: export_nbd_library, dependencies: export_nbd_needs)
