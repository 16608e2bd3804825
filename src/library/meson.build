public_include = include_directories('../../include')

library_needs = [runtime, export_direct]
library_library = static_library('library',
  files(
    'calls.c',
    'client.c',
    'connections.c',
    'embedded.c',
    'thread_slots.c',
    'windows.c',
  ),
  c_args: strict_warnings, include_directories: public_include, dependencies: library_needs)
library = declare_dependency(link_with: library_library, include_directories: public_include, dependencies: library_needs)

libweir_shared = shared_library('weir',
  link_whole: library_library, dependencies: library_needs, version: meson.project_version(), install: true,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'weir.map', link_depends: 'weir.map')
libweir = declare_dependency(link_with: libweir_shared, include_directories: public_include, dependencies: threads)

custom_target('libweir.a',
  input: [library_library, export_direct_library, runtime_library, config_library, export_snapshot_library,
    core_library, store_library, base_library],
  output: 'libweir.a', command: [find_program('archive'), '@OUTPUT@', '@INPUT@', '--', cc.cmd_array()],
  install: true, install_dir: get_option('libdir'))

install_headers('../../include/weir.h')
import('pkgconfig').generate(libweir_shared, libraries_private: library_needs,
  name: 'weir', description: 'Memory disks and a paced write-back cache, with cached reads at the speed of memcpy')
