store_needs = [base, dependency('liburing'), dependency('mount'), dependency('libnbd'), dependency('libxxhash'),
  dependency('blkid')]
rbd_module_folder = get_option('prefix') / get_option('libdir') / 'weir'
configure_file(output: 'rbd_paths.h', configuration: {'RBD_MODULE_FOLDER': '"@0@"'.format(rbd_module_folder)})
rbd_module_sources = files('rbd/module/client.c', 'rbd/module/image.c', 'rbd/module/lock.c')

store_library = static_library('store',
  files(
    'contents/contents.c',
    'contents/formats.c',
    'file/claim.c',
    'file/executors.c',
    'file/file.c',
    'file/perform.c',
    'file/target.c',
    'label/label.c',
    'layout.c',
    'lazy/lazy.c',
    'nbd/claim.c',
    'nbd/fence.c',
    'nbd/link.c',
    'nbd/nbd.c',
    'nbd/tracker.c',
    'overlay/map.c',
    'overlay/overlay.c',
    'pacing/cost.c',
    'pacing/health.c',
    'pacing/pacer.c',
    'pacing/queue.c',
    'rbd/claim.c',
    'rbd/rbd.c',
    'rbd/supervisor.c',
    'read_cache/index.c',
    'read_cache/layer.c',
    'read_cache/looped.c',
    'read_cache/saved.c',
    'read_cache/ssd.c',
    'stack/stack.c',
    'store.c',
    'stripe/stripe.c',
    'sync_io.c',
  ),
  c_args: strict_warnings, dependencies: store_needs)
store = declare_dependency(link_with: store_library, dependencies: store_needs)
