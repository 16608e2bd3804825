executable('nbd_pipeline', 'nbd_pipeline.c', c_args: strict_warnings)
executable('vhost_driver', 'vhost_driver.c', c_args: strict_warnings)
executable('library_reads', 'library_reads.c', c_args: strict_warnings, dependencies: libweir)
executable('library_writes', 'library_writes.c', c_args: strict_warnings, dependencies: libweir)
