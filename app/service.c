#include "app/service.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <systemd/sd-daemon.h>
#include <systemd/sd-login.h>

#include "control/control.h"
#include "vhost/rpc.h"
#include "vhost/store.h"

static void store_add(const char *name, int fd)
{
	char text[512];
	int rc;

	snprintf(text, sizeof text, "FDSTORE=1\nFDNAME=%s", name);
	if ((rc = sd_pid_notify_with_fds(0, 0, text, &fd, 1)) < 0)
		core_log(CORE_LOG_WARNING, "systemd cannot keep the connection %s: %s", name,
			 strerrordesc_np(-rc));
}

static void store_remove(const char *name)
{
	sd_notifyf(0, "FDSTOREREMOVE=1\nFDNAME=%s", name);
}

/* systemd would not follow it, and would start another server beside it again and again. */
static int refuse_outsider(pid_t successor)
{
	CORE_AUTO_FREE char *ours = NULL;
	CORE_AUTO_FREE char *theirs = NULL;

	if (sd_pid_get_cgroup(0, &ours) < 0 || sd_pid_get_cgroup(successor, &theirs) < 0 ||
	    strcmp(ours, theirs) == 0)
		return 0;
	return core_fail(-EPERM,
			 "the running server is a service of systemd's; use systemctl reload");
}

static void announce_successor(pid_t successor)
{
	sd_notifyf(0, "MAINPID=%d", successor);
}

void service_start(void)
{
	static const struct vhost_store_ops store = { store_add, store_remove };
	static const struct control_takeover_hooks hooks = { refuse_outsider, announce_successor };
	CORE_AUTO_FREE char **names = NULL;

	if (!getenv("NOTIFY_SOCKET"))
		return;
	control_takeover_set_hooks(&hooks);
	vhost_store_start(&store);

	int count = sd_listen_fds_with_names(1, &names);

	for (int i = 0; i < count; i++) {
		if (strncmp(names[i], VHOST_STORE_PREFIX, strlen(VHOST_STORE_PREFIX)) == 0)
			vhost_store_inherit(names[i], SD_LISTEN_FDS_START + i);
		free(names[i]);
	}
}

static bool disk_exists(const char *name)
{
	return control_object_find(NULL, VHOST_NOUN, name);
}

void service_announce_ready(void)
{
	pthread_mutex_lock(&control_lock);
	vhost_store_end_rest(disk_exists);
	pthread_mutex_unlock(&control_lock);
	sd_notify(0, "READY=1");
}
