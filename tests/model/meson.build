# The benchmarks use it too. nbdkit loads it, and has no sanitizer's run-time.
nbdkit = dependency('nbdkit', required: get_option('tests'))
if nbdkit.found()
  shared_module('model-disk', 'disk.c', name_prefix: '', include_directories: src_include,
    dependencies: [nbdkit.partial_dependency(compile_args: true), threads], override_options: ['b_sanitize=none'])
endif
