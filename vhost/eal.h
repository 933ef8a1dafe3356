/* DPDK's environment (EAL), which librte_vhost needs for its heap and its thread. */
#pragma once

/* As rte_eal_init(), less the work that only polling drivers need, which is most of its time. */
int vhost_eal_init(int argc, char **argv);
