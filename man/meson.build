scdoc = find_program('scdoc', native: true)
foreach page : ['weir.1', 'libweir.3', 'weir.conf.5', 'mount.weir.8']
  custom_target(page, input: page + '.scd', output: page, command: scdoc, feed: true, capture: true,
    install: true, install_dir: get_option('mandir') / 'man' + page.split('.')[-1])
endforeach
install_symlink('umount.weir.8', install_dir: get_option('mandir') / 'man8', pointing_to: 'mount.weir.8')
