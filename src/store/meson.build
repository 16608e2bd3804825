store_needs = [base, dependency('liburing'), dependency('mount'), dependency('libnbd'), dependency('libxxhash'),
  dependency('blkid')]
rbd_module_folder = get_option('prefix') / get_option('libdir') / 'weir'
configure_file(output: 'rbd_paths.h', configuration: {'RBD_MODULE_FOLDER': '"@0@"'.format(rbd_module_folder)})
rbd_module_sources = files('rbd_module/client.c', 'rbd_module/image.c', 'rbd_module/lock.c')

store_library = static_library('store',
  files(
    'file.c',
    'file_claim.c',
    'file_fence.c',
    'file_holder.c',
    'file_kernel.c',
    'file_perform.c',
    'file_pool.c',
    'file_ring.c',
    'file_source.c',
    'file_target.c',
    'job.c',
    'label.c',
    'label_search.c',
    'layout.c',
    'nbd.c',
    'nbd_claim.c',
    'nbd_command.c',
    'nbd_dialer.c',
    'nbd_fence.c',
    'nbd_ledger.c',
    'nbd_link.c',
    'rbd.c',
    'rbd_claim.c',
    'rbd_warden.c',
    'setbacks.c',
    'signature.c',
    'signature_format.c',
    'source.c',
    'stripe.c',
    'unix_peer.c',
    'visit.c',
  ),
  c_args: strict_warnings, dependencies: store_needs)
store = declare_dependency(link_with: store_library, dependencies: store_needs)
