/* The library, and connections to clusters, which images share. */
#include <argz.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/rbd/internal.h"

#define DEFAULT_CONF "?" /* in a description, where a path follows "=" */
#define FENCE_MEMORY_NS (60 * CORE_SEC)

CORE_LIBRARY_DEFINE(ceph, CEPH_FUNCTIONS, "librbd.so.1", "librbd1");

/* These outrank the user's files and the monitors' database. */
static const char *const required[][2] = {
	/* A completed write must outlive this process. */
	{ "rbd_cache", "false" },
	{ "rbd_persistent_cache_mode", "disabled" },
	/* A guest that changed a buffer under its checksum would reset everybody's connection. */
	{ "rbd_disable_zero_copy_writes", "true" },
	{ "rbd_blocklist_on_break_lock", "true" },
	/* A write that timed out could still land, over a later one. */
	{ "rados_osd_op_timeout", "0" },
	/* Each image has a bound of its own. A stalled one would use up a shared bound. */
	{ "objecter_inflight_ops", "0" },
	{ "objecter_inflight_op_bytes", "0" },
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, ceph_connection) connections;

/* ---- Descriptions: the user, the file, the cores, and then each setting's name and value ---- */

static int describe(const struct bdev_rbd_cluster *cluster, struct ceph_connection *connection)
{
	char **text = &connection->description, cores[CORE_CPUSET_TEXT_MAX];
	size_t *size = &connection->description_size;
	const char *user = cluster->user ?: "admin";

	if (strncmp(user, "client.", strlen("client.")) == 0)
		user += strlen("client.");

	int error = argz_add(text, size, user)
			    ?: argz_append(text, size, "=", cluster->conf != NULL)
			    ?: argz_add(text, size, cluster->conf ?: DEFAULT_CONF)
			    ?: argz_add(text, size, core_cpuset_format(&connection->cores, cores));

	for (const char *const *word = cluster->settings; !error && *word; word++)
		error = argz_add(text, size, *word);
	if (!error && cluster->keyring)
		error = argz_add(text, size, "keyring") ?: argz_add(text, size, cluster->keyring);
	return error ? core_fail(-ENOMEM, "out of memory for a connection to Ceph") : 0;
}

static const char *next_word(const struct ceph_connection *connection, const char *word)
{
	return argz_next(connection->description, connection->description_size, word);
}

static int choose_cores(const char *mask, cpu_set_t *cores)
{
	cpu_set_t usable;

	if (!mask) {
		core_spare_cores(cores);
		return 0;
	}

	int rc = core_cpuset_parse(mask, cores);

	sched_getaffinity(getpid(), sizeof usable, &usable);
	CPU_AND(cores, cores, &usable);
	if (rc == 0 && CPU_COUNT(cores) == 0)
		return core_fail(-EINVAL,
				 "core_mask %s has no core that the server may use; leave it out",
				 mask);
	return rc;
}

/* ---- Sharing ---- */

static void release(struct ceph_connection *connection)
{
	if (connection->rados)
		ceph.rados_shutdown(connection->rados);
	free(connection->description);
	free(connection);
}

int ceph_connection_find(const struct bdev_rbd_cluster *cluster, struct ceph_connection **found)
{
	struct ceph_connection *wanted = calloc(1, sizeof *wanted), *other;
	int rc;

	if (!wanted)
		return core_fail(-ENOMEM, "out of memory for a connection to Ceph");
	if ((rc = ceph_load()) < 0 || (rc = choose_cores(cluster->cores, &wanted->cores)) < 0 ||
	    (rc = describe(cluster, wanted)) < 0) {
		release(wanted);
		return rc;
	}

	CORE_LOCK_SCOPE(&lock);

	LIST_FOREACH(other, &connections, link)
		if (!other->is_blocklisted && other->description_size == wanted->description_size &&
		    memcmp(other->description, wanted->description, wanted->description_size) == 0)
			break;
	if (other) {
		release(wanted);
	} else {
		pthread_mutex_init(&wanted->lock, NULL);
		LIST_INSERT_HEAD(&connections, wanted, link);
	}
	*found = other ?: wanted;
	(*found)->references++;
	return 0;
}

struct ceph_connection *ceph_connection_get(struct ceph_connection *connection)
{
	CORE_LOCK_SCOPE(&lock);

	connection->references++;
	return connection;
}

void ceph_connection_put(struct ceph_connection *connection)
{
	pthread_mutex_lock(&lock);

	bool is_last = --connection->references == 0;

	if (is_last)
		LIST_REMOVE(connection, link);
	pthread_mutex_unlock(&lock);
	if (is_last)
		release(connection);
}

/* ---- Connecting ---- */

static void shut_down_at(rados_t *rados)
{
	if (*rados)
		ceph.rados_shutdown(*rados);
}

static int read_conf(rados_t rados, const char *word)
{
	const char *path = word[0] == '=' ? word + 1 : NULL;
	int rc = path && !path[0] ? 0 : ceph.rados_conf_read_file(rados, path);

	/* Settings or DNS may name the monitors. */
	if (rc == 0 || (!path && rc == -ENOENT))
		return 0;
	return core_fail(rc, "cannot read Ceph's configuration %s: %s; check the file",
			 path ?: "at its usual place", strerror(-rc));
}

/* A value is never repeated in a message: it may be a key. */
static int configure(const struct ceph_connection *connection, rados_t *rados)
{
	const char *user = connection->description, *conf = next_word(connection, user);
	const char *value = next_word(connection, conf), *name;
	int rc = ceph.rados_create(rados, user);

	if (rc < 0)
		return core_fail(rc, "cannot start a Ceph client: %s", strerror(-rc));
	if ((rc = read_conf(*rados, conf)) < 0)
		return rc;
	/* It holds writes back in order to merge them, which a guest has done already. */
	ceph.rados_conf_set(*rados, "rbd_io_scheduler", "none");
	if (CPU_COUNT(&connection->cores) == 1)
		ceph.rados_conf_set(*rados, "librados_thread_count", "1");
	while ((name = next_word(connection, value))) {
		value = next_word(connection, name);
		if ((rc = ceph.rados_conf_set(*rados, name, value)) < 0)
			return core_fail(-EINVAL, "Ceph %s %.64s; see ceph config help",
					 rc == -ENOENT ? "has no setting" : "refuses the value of",
					 name);
	}
	for (size_t i = 0; i < CORE_ARRAY_SIZE(required); i++)
		if (ceph.rados_conf_set(*rados, required[i][0], required[i][1]) < 0)
			return core_fail(-ELIBBAD, "librbd has no setting %s; install 16 or later",
					 required[i][0]);
	return 0;
}

int bdev_rbd_check_cluster(const struct bdev_rbd_cluster *cluster)
{
	CORE_CLEANUP(shut_down_at) rados_t rados = NULL;
	struct ceph_connection trial = { 0 };
	int rc = ceph_load()
			 ?: choose_cores(cluster->cores, &trial.cores)
			 ?: describe(cluster, &trial) ?: configure(&trial, &rados);

	free(trial.description);
	return rc;
}

int ceph_connection_connect(struct ceph_connection *connection)
{
	CORE_LOCK_SCOPE(&connection->lock);
	CORE_CLEANUP(shut_down_at) rados_t rados = NULL;
	int rc;

	if (connection->rados)
		return 0;
	if ((rc = configure(connection, &rados)) < 0)
		return rc;
	if ((rc = ceph.rados_connect(rados)) < 0)
		return core_fail(rc,
				 "cannot connect to Ceph as client.%s: %s; check that conf= names "
				 "the monitors, and that the server can read this user's key in "
				 "keyring=",
				 connection->description, strerror(-rc));
	connection->rados = rados;
	rados = NULL;
	return 0;
}

/* All of a dead server's images name one address, and monitors commit about one change a second. */
int ceph_connection_fence(struct ceph_connection *connection, char *address, uint32_t seconds)
{
	CORE_LOCK_SCOPE(&connection->lock);

	if (strcmp(connection->last_fenced, address) == 0 &&
	    core_clock() < connection->last_fenced_ns + FENCE_MEMORY_NS)
		return 0;

	/* An OSD serves a request only once it has the map that the request was sent under. */
	int rc = ceph.rados_blocklist_add(connection->rados, address, seconds)
			 ?: ceph.rados_wait_for_latest_osdmap(connection->rados);

	if (rc == 0) {
		snprintf(connection->last_fenced, sizeof(connection->last_fenced), "%s", address);
		connection->last_fenced_ns = core_clock();
	}
	return rc;
}

int ceph_check_overrides(rbd_image_t image, const char *uri)
{
	CORE_AUTO_FREE rbd_config_option_t *options = NULL;
	int count = 0, rc = ceph.rbd_config_image_list(image, NULL, &count);

	if (rc == -ERANGE)
		rc = (options = calloc(count, sizeof *options))
			     ? ceph.rbd_config_image_list(image, options, &count)
			     : -ENOMEM;
	if (rc < 0)
		return core_fail(rc, "%s: cannot read its configuration: %s", uri, strerror(-rc));
	for (const rbd_config_option_t *it = options; it && it < options + count; it++)
		for (size_t i = 0; i < CORE_ARRAY_SIZE(required); i++)
			if (strcmp(it->name, required[i][0]) == 0 &&
			    strcmp(it->value, required[i][1]) != 0)
				rc = core_fail(-EINVAL,
					       "%s: it or its pool sets %s to %s, which puts data "
					       "at risk; run rbd config image set IMAGE %s %s",
					       uri, it->name, it->value, it->name, required[i][1]);
	ceph.rbd_config_image_list_cleanup(options, count);
	return rc;
}
