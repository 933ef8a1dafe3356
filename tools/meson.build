private = get_option('datadir') / 'ferrule'
bindir = get_option('bindir')

install_data('ferrule-nvme', install_dir: bindir, install_mode: 'rwxr-xr-x')

# Python finds its packages beside a link's target, wherever the prefix is.
install_data('ferrulectl', 'report', install_dir: private, install_mode: 'rwxr-xr-x')
foreach package : ['ferrule_ctl', 'experiments']
  install_subdir(package, install_dir: private, exclude_directories: '__pycache__')
endforeach
foreach module : ['__init__', 'machine', 'process', 'stats']
  install_data('benchmark' / module + '.py', install_dir: private / 'benchmark')
endforeach
# What the report boots its guests with.
foreach file : ['__init__.py', 'accelerator.py', 'guest.py', 'init', 'initramfs.py', 'kernel.py', 'qemu.py']
  install_data('../guest-tests/lab' / file, install_dir: private / 'lab')
endforeach

# A folder, the name of a link in it, and where that leads. The report finds the programs by these.
links = [
  [bindir, 'ferrulectl', private / 'ferrulectl'],
  [bindir, 'ferrule-report', private / 'report'],
  [private, 'ferrule-nvme', bindir / 'ferrule-nvme'],
  [private / 'app', 'ferrule', bindir / 'ferrule'],
  [private / 'app', 'ferrule-perf', bindir / 'ferrule-perf'],
]
if get_option('fio_source') != ''
  links += [[private / 'app', 'ferrule-fio.so', get_option('libdir') / 'ferrule/ferrule-fio.so']]
endif
foreach link : links
  up = []
  foreach level : link[0].split('/')
    up += '..'
  endforeach
  install_symlink(link[1], pointing_to: '/'.join(up) / link[2], install_dir: link[0])
endforeach

meson.add_install_script('manpages', meson.project_version(), bindir, get_option('mandir'))
