private = get_option('datadir') / 'ferrule'

install_data('ferrule-nvme', install_dir: get_option('bindir'), install_mode: 'rwxr-xr-x')

# Python finds the package beside the link's target, wherever the prefix is.
install_data('ferrulectl', install_dir: private, install_mode: 'rwxr-xr-x')
install_subdir('ferrule_ctl', install_dir: private, exclude_directories: '__pycache__')
up = []
foreach level : get_option('bindir').split('/')
  up += '..'
endforeach
install_symlink(
  'ferrulectl',
  pointing_to: '/'.join(up) / private / 'ferrulectl',
  install_dir: get_option('bindir'),
)

meson.add_install_script('manpages', meson.project_version(), get_option('bindir'), get_option('mandir'))
