cmocka = dependency('cmocka')

subdir('fuzz')
subdir('sim')
subdir('unit')

executable('canary', 'canary.c', dependencies: threads, build_by_default: false)
executable('library_stress', 'system/support/library_stress.c', dependencies: [libweir, dependency('libnbd')])
