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
dpdk_headers = dependency('libdpdk', include_type: 'system').partial_dependency(
  compile_args: true,
  includes: true,
)
add_project_dependencies(dpdk_headers, language: 'c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DFERRULE_VERSION="@0@"'.format(meson.project_version()),
  '-mtune=generic',
  '-mprfchw', # a no-op on the x86-64-v2 CPUs that lack it
  '-Wno-unused-parameter',
  '-Wshadow',
  '-Wmissing-prototypes',
  '-Wvla',
  language: 'c',
)
if get_option('fuzz')
  add_project_arguments('-fsanitize=fuzzer-no-link', language: 'c')
endif

# Static, and one by one: the `libdpdk` dependency would bring in every driver.
dpdk = []
foreach name : ['vhost', 'dmadev', 'net', 'mbuf', 'mempool', 'ring', 'eal', 'telemetry', 'kvargs']
  dpdk += cc.find_library('rte_' + name, static: true)
endforeach
dpdk += [dependency('numa'), dependency('libbsd'), dependency('threads')]

root = include_directories('.')

subdir('core')
subdir('nvme')
subdir('nvmf_initiator')
subdir('bdev')
subdir('vhost')
subdir('app')
subdir('tests')
subdir('configs')
subdir('tools')
