export_vhost_library = static_library('export_vhost',
  files(
    'block.c',
    'device.c',
    'inflight.c',
    'memory.c',
    'queue.c',
    'ring.c',
    'server.c',
  ),
  c_args: strict_warnings, dependencies: core)
export_vhost = declare_dependency(link_with: export_vhost_library, dependencies: core)
