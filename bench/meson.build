executable('nbd_pipeline', 'nbd_pipeline.c', c_args: strict_warnings)
