unit_folder = 'lib/systemd/system'
configure_file(input: 'weir@.service.in', output: 'weir@.service',
  configuration: {'bindir': get_option('prefix') / get_option('bindir')}, install_dir: unit_folder)
install_data('weir@.socket', install_dir: unit_folder)
