export_nbd_needs = [core, dependency('gnutls')]
export_nbd_library = static_library('export_nbd',
  files(
    'command.c',
    'connection.c',
    'handshake.c',
    'input.c',
    'io.c',
    'piece.c',
    'read.c',
    'reply.c',
    'request.c',
    'server.c',
    'tls.c',
    'transport.c',
    'transport_tls.c',
    'write.c',
  ),
  c_args: strict_warnings, dependencies: export_nbd_needs)
export_nbd = declare_dependency(link_with: export_nbd_library, dependencies: export_nbd_needs)
