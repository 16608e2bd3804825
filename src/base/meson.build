base_library = static_library('base',
  files(
    'failure.c',
    'loop.c',
  ),
  c_args: strict_warnings, include_directories: src_include, dependencies: threads)
base = declare_dependency(link_with: base_library, include_directories: src_include, dependencies: threads)
