store_needs = [base, dependency('liburing'), dependency('mount'), dependency('libnbd'), dependency('libxxhash'),
  dependency('blkid')]
store_library = static_library('store',
  files(
    'file.c',
    'file_claim.c',
    'file_holder.c',
    'file_kernel.c',
    'file_perform.c',
    'file_pool.c',
    'file_ring.c',
    'file_target.c',
    'job.c',
    'layout.c',
    'nbd.c',
    'nbd_claim.c',
    'nbd_command.c',
    'nbd_dialer.c',
    'nbd_fence.c',
    'nbd_link.c',
    'source.c',
  ),
  c_args: strict_warnings, dependencies: store_needs)
store = declare_dependency(link_with: store_library, dependencies: store_needs)
