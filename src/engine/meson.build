engine_needs = [base, store, disk]
engine_library = static_library('engine',
  files(
    'backing.c',
    'deposits.c',
    'engine.c',
    'holdings.c',
    'home.c',
    'listener.c',
    'run_folder.c',
    'settings.c',
    'settings_finish.c',
  ),
  c_args: strict_warnings, dependencies: engine_needs)
engine = declare_dependency(link_with: engine_library, dependencies: engine_needs)
