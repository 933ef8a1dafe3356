/* Bdevs on Ceph's RBD images. These calls are for control threads, and may block. */
#pragma once

#include "bdev/bdev.h"

#define BDEV_RBD_NAME_MAX 255

/* How to reach a cluster. Images whose descriptions are equal share a connection. */
struct bdev_rbd_cluster {
	const char *user;	     /* NULL: admin */
	const char *conf;	     /* NULL: where Ceph's tools look; "": no file */
	const char *keyring;	     /* NULL: what the configuration says */
	const char *cores;	     /* for the library's threads; NULL: those with no reactor */
	const char *const *settings; /* names and values in turn, ending with NULL */
};

/* An empty namespace is the default one, and an empty snapshot the image itself. */
struct bdev_rbd_address {
	char pool[BDEV_RBD_NAME_MAX + 1];
	char namespace[BDEV_RBD_NAME_MAX + 1];
	char image[BDEV_RBD_NAME_MAX + 1];
	char snapshot[BDEV_RBD_NAME_MAX + 1];
};

#define BDEV_RBD_URI_SIZE (sizeof("rbd://") + sizeof(struct bdev_rbd_address))

struct bdev_rbd_options {
	const char *name;
	uuid_t uuid;
	struct bdev_rbd_address address;
	uint32_t block_size;
	bool read_only;
	bool allow_shared;
	uint64_t predecessor;	/* 0, or the client that writes the image until a takeover */
	bool is_retry;		/* nobody has just asked for it, so it fences no other host */
	bool waits_for_cluster; /* however long; otherwise -ETIMEDOUT after some seconds */
	bool (*stopping)(void); /* optional: whether to give up waiting */
	void (*reopen)(const char *name, uint64_t serial); /* as in struct bdev_definition */
};

/* Writes rbd://POOL[/NAMESPACE]/IMAGE[@SNAPSHOT], and returns `uri`. */
const char *bdev_rbd_format(const struct bdev_rbd_address *address, char uri[BDEV_RBD_URI_SIZE]);
/* Loads the library and reads the configuration, but asks nothing of the cluster. */
int bdev_rbd_check_cluster(const struct bdev_rbd_cluster *cluster);
int bdev_rbd_create(const struct bdev_rbd_cluster *cluster, const struct bdev_rbd_options *options);
/* Grows the image, or with size 0 only takes up the size that it has. */
int bdev_rbd_resize(const char *name, uint64_t size);

/* ---- For a server that is being taken over ---- */

/* Gives the number that the image's cluster knows this server by. -ENODEV if it is no image. */
int bdev_rbd_get_client(const char *name, uint64_t *client);
/* Fails if any is fenced or stalled. */
int bdev_rbd_check_all(void);
/* Closes every image, none of which has a request. The process must exit next. */
void bdev_rbd_close_all(uint64_t deadline_ns);
