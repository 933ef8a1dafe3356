/*
 * An NVMe controller in memory, under the real PCIe transport: registers, rings, MSI-X and an
 * IOMMU. It is as strict as the specification allows, and aborts the test program at a breach.
 */
#pragma once

#include "nvme/iommu.h"
#include "nvme/pcie.h"

#define SIM_NAMESPACES 4
#define SIM_QUEUES 4 /* with the admin queue */
#define SIM_MAX_PENDING 1024

struct sim_namespace {
	uint64_t blocks; /* 0: not active */
	uint8_t block_shift;
	uint8_t metadata;
	uint8_t command_set;
	uint8_t identity; /* fills its UUID */
	uint16_t boundary;
	bool unidentifiable;
	bool write_protected;
	uint8_t *media; /* the test's, so that two controllers can share it */
};

/* What a test may set and read, between sim_lock() and sim_unlock(). */
struct sim_state {
	/* Read at each bring-up. */
	struct sim_namespace namespaces[SIM_NAMESPACES];
	uint8_t mdts;
	uint8_t doorbell_stride;
	uint16_t max_entries; /* 0: 1024 */
	unsigned io_queues;   /* 0: as many as there is room for */
	bool sgl;
	bool plain;	  /* neither deallocate nor write-zeroes */
	bool limits_only; /* it tells of those two by their limits, and not in ONCS */
	bool no_cache;
	char serial; /* added to its last digit */
	uint32_t pci_id;
	uint8_t stripe;	     /* as Intel's drives give it; no read or write may cross one */
	uint32_t ana_groups; /* of the 2048 that it could have; the last has namespace 1 */
	uint8_t ana_state, ana_seconds; /* of that group; the time that a transition may take */
	bool no_interrupts;
	uint64_t shutdown_ns;	/* how long one takes */
	uint32_t keep_alive_ms; /* what it has made of the host's; 0: it does not say */

	/* Faults. */
	unsigned hold;	    /* so many I/O commands are taken and then left alone */
	bool release;	    /* until this is set */
	bool ignore_aborts; /* or they are aborted */
	uint64_t linger_ns; /* a held write of 4 KiB lands this long after the next reset */
	bool reorder;
	unsigned fail; /* so many I/O commands end with `fail_status` */
	uint16_t fail_status;
	unsigned repeat;      /* so many I/O commands are answered twice */
	bool flapping;	      /* each I/O command is fatal */
	bool fatal;	      /* until a reset */
	bool stuck;	      /* it ignores CC.EN until its function is reset */
	bool unplugged;	      /* it reads as all ones */
	bool ignores_deletes; /* of queues */
	bool silent;	      /* it takes no command */
	bool unreachable;     /* as a fabric: connections are refused */
	bool unsent;	      /* as a fabric: no command has left the host */
	bool slow_to_pin;     /* the IOMMU maps nothing until this is cleared */
	bool namespaces_changed;

	/* What it has seen. */
	unsigned commands[16]; /* I/O, by opcode */
	unsigned fua, sgls, aborts, keep_alives, enables, shutdowns, function_resets;
	unsigned pending, most_pending, late_writes;
	uint64_t last_write_ns, last_enable_ns, last_shutdown_ns;
	bool released, pinning;
};

struct sim;

/* The caller frees `media`. A second one at an address is the drive that is put back there. The
 * controller is at trtype "sim" or "simfabric", and this address. */
struct sim *sim_create(const char *address, const struct sim_state *state);
void sim_destroy(struct sim *sim);
struct sim_state *sim_lock(struct sim *sim);
void sim_unlock(struct sim *sim);

#define SIM_SET(sim, field, value) (sim_lock(sim)->field = (value), sim_unlock(sim))
#define SIM_GET(sim, field)                             \
	({                                              \
		uint64_t value_ = sim_lock(sim)->field; \
		sim_unlock(sim);                        \
		value_;                                 \
	})

/* Asks for the device back, as the kernel does to unbind it. */
void sim_request_removal(struct sim *sim);

/*
 * For benchmarks. After sim_hand_over(), the caller serves the I/O queues with sim_answer(),
 * which completes the first one's commands and moves no data.
 */
void sim_hand_over(struct sim *sim);
unsigned sim_answer(struct sim *sim, unsigned most);
