src_include = include_directories('.')

# Lowest first: each folder is a static library that uses only those before it.
subdir('base')
subdir('store')
subdir('cache')
subdir('writeback')
subdir('disk')
subdir('export/nbd')
subdir('engine')
subdir('library')
subdir('export/direct')
subdir('server')
subdir('cli')
