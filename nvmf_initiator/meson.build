nvmf_initiator_sources = files(
  'address.c',
  'auth.c',
  'fabrics.c',
  'host.c',
  'initiator.c',
)
nvmf_initiator_dependencies = [
  core,
  dependency('libisal'),
  dependency('uuid'),
]
nvmf_initiator = declare_dependency(
  link_with: static_library(
    'nvmf_initiator',
    nvmf_initiator_sources,
    dependencies: nvmf_initiator_dependencies,
  ),
  dependencies: nvmf_initiator_dependencies,
)
