subdir('fuzz')
subdir('unit')
subdir('sim')

executable('canary', 'canary.c', dependencies: threads, build_by_default: false)
