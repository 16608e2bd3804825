subdir('systemd')

install_data('weir.bash', rename: 'weir', install_dir: get_option('datadir') / 'bash-completion/completions')
install_data('weir-alerts.yml', install_dir: get_option('datadir') / 'doc/weir')
install_subdir('../docs', install_dir: get_option('datadir') / 'doc/weir', strip_directory: true)

# mount(8) does not look in /usr/local/sbin. An install anywhere else stays within its prefix.
helper_folder = get_option('mount_helper_dir')
if helper_folder == ''
  helper_folder = get_option('prefix') == '/usr/local' ? '/usr/sbin' : get_option('sbindir')
endif
foreach helper : ['mount.weir', 'umount.weir']
  install_symlink(helper, install_dir: helper_folder, pointing_to: get_option('prefix') / get_option('bindir') / 'weir')
endforeach
