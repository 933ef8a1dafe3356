command = [
  get_option('prefix') / get_option('bindir') / 'ferrule',
  '-S /run/ferrule -r /run/ferrule/rpc.sock \\\n',
  '--state-file /var/lib/ferrule/state.json --socket-group ferrule-guests $FERRULE_OPTIONS',
]
# systemd looks under lib/ whatever libdir is.
configure_file(
  input: 'systemd/ferrule.service.in',
  output: 'ferrule.service',
  configuration: {
    'command': ' '.join(command),
    'libexecdir': get_option('prefix') / get_option('libexecdir'),
  },
  install_dir: 'lib/systemd/system',
)
install_data('systemd/back-off', install_dir: get_option('libexecdir') / 'ferrule')
install_data('systemd/ferrule.sysusers', rename: 'ferrule.conf', install_dir: 'lib/sysusers.d')
install_data(
  'ferrulectl.bash',
  rename: 'ferrulectl',
  install_dir: get_option('datadir') / 'bash-completion/completions',
)
install_data(
  'monitoring/alerts.yml',
  'monitoring/dashboard.json',
  install_dir: get_option('datadir') / 'ferrule/monitoring',
)
