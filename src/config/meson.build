config_needs = [core, dependency('inih')]
config_library = static_library('config',
  files(
    'file.c',
    'footprint.c',
    'memory_plan.c',
    'settings.c',
    'settings_finish.c',
    'syntax.c',
  ),
  c_args: strict_warnings, dependencies: config_needs)
config = declare_dependency(link_with: config_library, dependencies: config_needs)
