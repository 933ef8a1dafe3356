# systemd looks under lib/ whatever libdir is.
configure_file(
  input: 'systemd/ferrule.service.in',
  output: 'ferrule.service',
  configuration: {'bindir': get_option('prefix') / get_option('bindir')},
  install_dir: 'lib/systemd/system',
)
install_data('systemd/ferrule.sysusers', rename: 'ferrule.conf', install_dir: 'lib/sysusers.d')
install_data(
  'ferrulectl.bash',
  rename: 'ferrulectl',
  install_dir: get_option('datadir') / 'bash-completion/completions',
)
