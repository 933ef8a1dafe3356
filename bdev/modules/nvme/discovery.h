/* Discovery services. Subsystem number N of the service NAME is the controller NAMEN. */
#pragma once

#include "bdev/modules/nvme/nvme.h"
#include "nvmf_initiator/nvmf_initiator.h"

#define DISCOVERY_NAME_ROOM (BDEV_NAME_MAX - 15) /* leaves room for two numbers */
#define DISCOVERY_SUBSYSTEMS_MAX NVMF_DISCOVERY_MAX_ENTRIES
#define DISCOVERY_SOURCES_MAX 16
#define DISCOVERY_WAIT_STEP_US 10000

struct discovery_path {
	struct nvme_transport_id trid; /* normalized */
	char controller[BDEV_NAME_MAX + 1];
	unsigned listed; /* a mask of the sources whose logs have it */
	bool lingering;
	LIST_ENTRY(discovery_path) link;
};

/* A discovery controller: the service's own, or one that a referral leads to. */
struct discovery_source {
	struct discovery_service *service;
	struct nvme_transport_id trid;
	struct nvme_ctrlr *ctrlr; /* NULL: no source here */
	uint64_t due_ns;	  /* when to read its log, if no event comes first */

	/* Under `discovery_lock`. Only the service's thread changes `ctrlr` and `log`, and reads
	 * them without. */
	bool news;
	struct nvmf_discovery *log; /* the last one that was followed */
	char error[NVME_MESSAGE_MAX];
};

struct discovery_service {
	/* Fixed. */
	char name[DISCOVERY_NAME_ROOM + 1];
	struct nvme_transport_id trid;
	struct bdev_nvme_options template; /* for its paths */
	struct nvme_options options;	   /* for its sources */
	bool persistent;
	bool follows_referrals;
	bool (*must_wait)(void); /* while true, no log is read */
	pthread_t thread;

	/* Under `discovery_lock`. Only its thread changes `paths`, and reads it without. */
	pthread_cond_t wake;
	bool news;
	bool stopping;
	char *subnqns[DISCOVERY_SUBSYSTEMS_MAX]; /* by number; it only grows, so no name changes its
						    meaning */
	size_t subnqn_count;
	LIST_HEAD(, discovery_path) paths;
	struct discovery_source sources[DISCOVERY_SOURCES_MAX]; /* its own is the first */
	bool is_changing; /* a log is being followed, and its referrals may not be sources yet */
	TAILQ_ENTRY(discovery_service) link;
};

/* The driver takes it to bring news, and it is never held across a wait. */
extern pthread_mutex_t discovery_lock;
extern TAILQ_HEAD(discovery_list, discovery_service) discovery_services;

static inline unsigned discovery_source_bit(const struct discovery_source *source)
{
	return 1U << (source - source->service->sources);
}

/* ---- discovery.c ---- */

/* Starts the thread of a service whose fixed fields are set. */
int discovery_open(struct discovery_service *service);
/* For one that is not open. */
void discovery_free(struct discovery_service *service);
/* Detaches the service's paths too, and frees it. */
void discovery_stop(struct discovery_service *service);
/* Under `discovery_lock`. Returns NULL with a message. */
struct discovery_service *discovery_find(const char *name);
/* Fails with -ETIMEDOUT, and what it is that takes the time, until the service is settled. */
int discovery_check_settled(const char *name);

/* ---- discovery_paths.c: on the service's thread, or before that starts ---- */

bool discovery_same_path(const struct nvme_transport_id *a, const struct nvme_transport_id *b);
/* Gives a subsystem the next number. Under `discovery_lock`, once the service is open. */
int discovery_number_subsystem(struct discovery_service *service, const char *subnqn);
/* Makes a record into an address to connect to. */
int discovery_take_address(const struct discovery_source *source,
			   const struct nvme_transport_id *listed, struct nvme_options *options);
/* Attaches what the log lists. It takes the log over. */
void discovery_follow_log(struct discovery_source *source, struct nvmf_discovery *log);
void discovery_unlist_paths(const struct discovery_source *source);
void discovery_remove_unlisted(struct discovery_service *service);
void discovery_remove_paths(struct discovery_service *service);
