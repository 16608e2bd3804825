store_needs = [base]
store_library = static_library('store',
  files(
    'layout.c',
  ),
  c_args: strict_warnings, dependencies: store_needs)
store = declare_dependency(link_with: store_library, dependencies: store_needs)
