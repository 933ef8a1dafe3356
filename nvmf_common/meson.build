nvmf_common_sources = files(
  'address.c',
  'dhchap.c',
  'psk.c',
  'rdma.c',
  'secret.c',
  'tls.c',
  'tls_records.c',
)
nvmf_common_dependencies = [
  core,
  dependency('libcrypto'),
  dependency('libibverbs'),
  dependency('libisal'),
  dependency('librdmacm'),
  dependency('libssl'),
]
nvmf_common = declare_dependency(
  link_with: static_library(
    'nvmf_common',
    nvmf_common_sources,
    dependencies: nvmf_common_dependencies,
  ),
  dependencies: nvmf_common_dependencies,
)
