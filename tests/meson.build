cmocka = dependency('cmocka')

subdir('fuzz')
subdir('sim')
subdir('unit')

executable('canary', 'canary.c', dependencies: threads, build_by_default: false)
executable('library_stress', 'system/support/library_stress.c', dependencies: [libweir, dependency('libnbd')])

# Another build of the program, to upgrade to.
executable('weir-other', cli_sources, 'system/support/other_build.c', dependencies: cli_needs,
  c_args: '-DWEIR_VERSION="other"', override_options: ['optimization=0'],
  link_args: '-Wl,--wrap=handover_bytes,--wrap=handover_finish,--wrap=frontends_take_leases,--wrap=worker_run'
    + ',--wrap=promise_make')
