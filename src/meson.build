src_include = include_directories('.')

# Lowest first: each folder is a static library that uses only those before it.
subdir('base')
subdir('store')
subdir('export/nbd')
