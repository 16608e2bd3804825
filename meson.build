project('weir', 'c',
  version: '0.2.0',
  license: 'BSD-2-Clause',
  meson_version: '>=1.0',
  default_options: ['c_std=gnu17', 'buildtype=debugoptimized', 'warning_level=2', 'libdir=lib'])

cc = meson.get_compiler('c')
add_project_arguments('-D_GNU_SOURCE', '-D_FILE_OFFSET_BITS=64', language: 'c')

if get_option('b_sanitize') != 'none'
  add_project_arguments('-DWEIR_CHECKED', language: 'c')
endif

# Tests are spared these.
strict_warnings = cc.get_supported_arguments(
  '-Wconversion', '-Wshadow', '-Wformat=2', '-Wmissing-prototypes', '-Wstrict-prototypes', '-Wundef', '-Wvla',
  '-Wwrite-strings')

threads = dependency('threads')

subdir('src')
weir = executable('weir', cli_sources,
  c_args: strict_warnings + ['-DWEIR_VERSION="@0@"'.format(meson.project_version())],
  dependencies: cli_needs, install: true)
# Defined here so that it lies beside the binary. has_header would go on saying no after librbd-dev is installed.
if run_command(cc.cmd_array(), '-E', '-include', 'rbd/librbd.h', '-xc', '/dev/null', check: false).returncode() == 0
  shared_library('weir-rbd', rbd_module_sources,
    name_prefix: '', gnu_symbol_visibility: 'hidden', c_args: strict_warnings, override_options: ['b_lundef=false'],
    dependencies: base, link_args: ['-lrbd', '-lrados'], install: true,
    install_dir: rbd_module_folder)
endif
subdir('bench')
subdir('tests/model')
subdir('man')
subdir('packaging')
if dependency('cmocka', required: get_option('tests')).found()
  subdir('tests')
endif
