project(
  'ferrule',
  'c',
  version: '0.1.0',
  meson_version: '>= 1.0',
  default_options: [
    'c_std=gnu11',
    'warning_level=2',
    'buildtype=debugoptimized',
    'b_lto=true',
    'b_ndebug=true',
  ],
)

cc = meson.get_compiler('c')

# DPDK's flags go to every file: they name the CPU, and code is inlined only between equal CPUs.
libdpdk = dependency('libdpdk', version: '>= 22.11', include_type: 'system')
add_project_dependencies(libdpdk.partial_dependency(compile_args: true, includes: true), language: 'c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DFERRULE_VERSION="@0@"'.format(meson.project_version()),
  '-mtune=generic',
  '-Wno-unused-parameter',
  '-Wshadow',
  '-Wmissing-prototypes',
  '-Wvla',
  language: 'c',
)
if host_machine.cpu_family() == 'x86_64'
  add_project_arguments('-mprfchw', language: 'c') # a no-op on the x86-64-v2 CPUs that lack it
endif
if get_option('fuzz')
  add_project_arguments('-fsanitize=fuzzer-no-link', language: 'c')
endif

# One by one: the `libdpdk` dependency would bring in every driver.
dpdk_names = ['vhost', 'dmadev', 'net', 'mbuf', 'mempool', 'ring', 'eal', 'telemetry', 'kvargs']
if libdpdk.version().version_compare('>= 25.11')
  dpdk_names += 'argparse'
endif
if libdpdk.version().version_compare('>= 23.11')
  dpdk_names += 'log'
endif
dpdk_directory = libdpdk.get_variable('libdir')
static_dpdk = cc.find_library(
  'rte_vhost',
  dirs: dpdk_directory,
  static: true,
  required: get_option('static_dpdk'),
).found()
dpdk = []
foreach name : dpdk_names
  dpdk += cc.find_library('rte_' + name, dirs: dpdk_directory, static: static_dpdk)
endforeach
dpdk += [dependency('numa'), dependency('threads')]
if static_dpdk
  dpdk += dependency('libbsd')
endif
summary('DPDK', libdpdk.version() + (static_dpdk ? ', static' : ', shared'))

root = include_directories('.')

subdir('core')
subdir('control')
subdir('nvme')
subdir('nvmf_common')
subdir('nvmf_initiator')
subdir('bdev')
subdir('vhost')
subdir('nbd')
subdir('nvmf_target')
subdir('app')
subdir('tests')
subdir('configs')
subdir('tools')
