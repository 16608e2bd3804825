base_needs = [threads, dependency('mount')]
base_library = static_library('base',
  files(
    'handover.c',
    'log.c',
    'loop.c',
    'machine.c',
    'memfd.c',
    'polling.c',
    'progress.c',
    'shared_memory.c',
    'socket.c',
    'text.c',
    'units.c',
  ),
  c_args: strict_warnings, include_directories: src_include, dependencies: base_needs)
base = declare_dependency(link_with: base_library, include_directories: src_include, dependencies: base_needs)
