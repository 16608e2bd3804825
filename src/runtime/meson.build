runtime_needs = [config]
runtime_library = static_library('runtime',
  files(
    'disk_thread.c',
    'engine.c',
    'fast_store.c',
    'hand_over.c',
    'health_log.c',
    'journal_mark.c',
    'journaling.c',
    'live_settings.c',
    'loader.c',
    'note.c',
    'read_caching.c',
    'resources.c',
    'run_folder/listener.c',
    'run_folder/run_folder.c',
    'warm_file.c',
    'warm_list.c',
    'write_logging.c',
    'store_stamp.c',
  ),
  c_args: strict_warnings, dependencies: runtime_needs)
runtime = declare_dependency(link_with: runtime_library, dependencies: runtime_needs)
