config_needs = [core, export_snapshot, dependency('inih')]
config_library = static_library('config',
  files(
    'change.c',
    'check.c',
    'file.c',
    'hand_over.c',
    'memory_plan.c',
    'promise.c',
    'settings.c',
    'syntax.c',
  ),
  c_args: strict_warnings, dependencies: config_needs)
config = declare_dependency(link_with: config_library, dependencies: config_needs)
